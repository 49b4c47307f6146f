; Runs blocks one after another, with each of a block's threads as a coroutine.
;
; A thread runs until it exits or has to wait for others. A warp runs until its lanes are at a barrier or have exited,
; and a block passes a barrier once all of its warps are there. support.py explains the notation, and appends @switch.

; The scheduler is a coroutine too, so that @tw_stop can leave from any depth.
define void @tw_run_blocks(ptr %block) nounwind {
  %top = load ptr, ptr %block->free_stack
  %below = getelementptr i8, ptr %top, i64 -$STACK_BYTES
  store ptr %below, ptr %block->free_stack
  call void @prepare(ptr %block->scheduler, ptr %top, ptr @run_blocks)
  call void @switch(ptr %block->scheduler, ptr %block->host)
  ret void
}

define void @tw_stop(ptr %thread, i64 %outcome, i64 %first, i64 %second, i64 %third) noreturn noinline nounwind {
  %block = load ptr, ptr %thread->block
  %number = load i64, ptr %thread->number
  store i64 %outcome, ptr %block->outcome
  store i64 %number, ptr %block->culprit
  %one = insertvalue [3 x i64] poison, i64 %first, 0
  %two = insertvalue [3 x i64] %one, i64 %second, 1
  %details = insertvalue [3 x i64] %two, i64 %third, 2
  store [3 x i64] %details, ptr %block->details
  call void @switch(ptr %block->host, ptr %block->scheduler)
  unreachable
}

define void @tw_wait(ptr %thread, i64 %waiting, i64 %line) alwaysinline nounwind {
  %block = load ptr, ptr %thread->block
  store i64 %waiting, ptr %thread->waiting
  store i64 %line, ptr %thread->line
  call void @switch(ptr %block->scheduler, ptr %thread->context)
  ret void
}

define internal void @run_blocks(ptr %block) noreturn nounwind {
entry:
  %stacks = load ptr, ptr %block->free_stack
  %shared = load ptr, ptr %block->shared
  %bytes = load i64, ptr %block->shared_bytes
  br label %next
next:
  store ptr %stacks, ptr %block->free_stack
  call void @llvm.memset.p0.i64(ptr %shared, i8 $POISON, i64 %bytes, i1 false)
  call void @run_block(ptr %block)
  %ctaid = load ptr, ptr %block->ctaid
  %following = getelementptr i32, ptr %ctaid, i64 3
  store ptr %following, ptr %block->ctaid
  %blocks = load i64, ptr %block->blocks_left
  %left = sub i64 %blocks, 1
  store i64 %left, ptr %block->blocks_left
  %more = icmp ne i64 %left, 0
  br i1 %more, label %next, label %done
done:
  %thread = load ptr, ptr %block->threads
  call void @tw_stop(ptr %thread, i64 $FINISHED, i64 0, i64 0, i64 0)
  unreachable
}

; Warps and lanes run in the order of their numbers exclusive-or a random one, so any two come in either order.
define internal void @run_block(ptr %block) nounwind {
entry:
  %threads = load ptr, ptr %block->threads
  %count = load i64, ptr %block->thread_count
  %writers = load ptr, ptr %block->writers
  %readers = load ptr, ptr %block->readers
  %bytes = load i64, ptr %block->shared_bytes
  %marks = mul i64 %bytes, 2
  br label %interval
interval:
  call void @llvm.memset.p0.i64(ptr %writers, i8 0, i64 %marks, i1 false)
  call void @llvm.memset.p0.i64(ptr %readers, i8 0, i64 %marks, i1 false)
  %order = call i64 @random_below_32(ptr %block)
  br label %warp
warp:
  %turn = phi i64 [0, %interval], [%following, %next]
  %number = xor i64 %turn, %order
  %first = mul i64 %number, 32
  %lanes = sub i64 %count, %first
  %exists = icmp sgt i64 %lanes, 0
  br i1 %exists, label %run, label %next
run:
  %leader = getelementptr $THREAD, ptr %threads, i64 %first
  %present = call i64 @llvm.smin.i64(i64 %lanes, i64 32)
  call void @run_warp(ptr %block, ptr %leader, i64 %present)
  br label %next
next:
  %following = add i64 %turn, 1
  %more = icmp ult i64 %following, 32
  br i1 %more, label %warp, label %met
met:
  %waiting = call i64 @agreed_wait(ptr %threads, i64 %count, i64 32)
  %exited = icmp eq i64 %waiting, $EXITED
  br i1 %exited, label %done, label %interval
done:
  ret void
}

define internal void @run_warp(ptr %block, ptr %leader, i64 %lanes) nounwind {
entry:
  br label %round
round:
  %order = call i64 @random_below_32(ptr %block)
  br label %lane
lane:
  %turn = phi i64 [0, %round], [%following, %next]
  %number = xor i64 %turn, %order
  %exists = icmp ult i64 %number, %lanes
  br i1 %exists, label %run, label %next
run:
  %thread = getelementptr $THREAD, ptr %leader, i64 %number
  call void @resume(ptr %block, ptr %thread)
  br label %next
next:
  %following = add i64 %turn, 1
  %more = icmp ult i64 %following, 32
  br i1 %more, label %lane, label %met
met:
  %waiting = call i64 @agreed_wait(ptr %leader, i64 %lanes, i64 1)
  %again = icmp eq i64 %waiting, $IN_WARP
  br i1 %again, label %round, label %done
done:
  ret void
}

; What every `step`th of `count` threads waits for. They must all be on one line.
define internal i64 @agreed_wait(ptr %leader, i64 %count, i64 %step) nounwind {
entry:
  %line = load i64, ptr %leader->line
  br label %compare
compare:
  %index = phi i64 [0, %entry], [%following, %next]
  %thread = getelementptr $THREAD, ptr %leader, i64 %index
  %own = load i64, ptr %thread->line
  %apart = icmp ne i64 %own, %line
  %other = load i64, ptr %leader->number
  stop if %apart: $DIVERGENCE, %other
  br label %next
next:
  %following = add i64 %index, %step
  %more = icmp ult i64 %following, %count
  br i1 %more, label %compare, label %done
done:
  %waiting = load i64, ptr %leader->waiting
  ret i64 %waiting
}

; A thread keeps a stack only if it waits. So where none does, they all run on the same one, which stays in the cache.
define internal void @resume(ptr %block, ptr %thread) alwaysinline nounwind {
entry:
  %before = load i64, ptr %thread->waiting
  %fresh = icmp eq i64 %before, $EXITED
  br i1 %fresh, label %start, label %continue
continue:
  call void @switch(ptr %thread->context, ptr %block->scheduler)
  ret void
start:
  %top = load ptr, ptr %block->free_stack
  call void @prepare(ptr %thread->context, ptr %top, ptr @run_thread)
  call void @switch(ptr %thread->context, ptr %block->scheduler)
  %after = load i64, ptr %thread->waiting
  %exited = icmp eq i64 %after, $EXITED
  %below = getelementptr i8, ptr %top, i64 -$STACK_BYTES
  %free = select i1 %exited, ptr %top, ptr %below
  store ptr %free, ptr %block->free_stack
  %reached = load ptr, ptr %thread->context
  %limit = getelementptr i8, ptr %below, i64 4096  ; For the routines that it may call later.
  %overflow = icmp ult ptr %reached, %limit
  stop if %overflow: $STACK_OVERFLOW
  ret void
}

define internal void @run_thread(ptr %thread) noreturn nounwind {
  %block = load ptr, ptr %thread->block
  %copies = load ptr, ptr %thread->first_copy
  store ptr %copies, ptr %thread->next_copy
  %kernel = load ptr, ptr %block->kernel
  call void %kernel(ptr %thread)
  %arguments = load ptr, ptr %block->arguments
  %flag = load ptr, ptr %arguments
  %status = load volatile i32, ptr %flag
  %failed = icmp ne i32 %status, 0
  stop if %failed: $BAD_INDEX
  call void @tw_wait(ptr %thread, i64 $EXITED, i64 0)
  unreachable
}

; The first switch to this context calls `function` with the context's address.
define internal void @prepare(ptr %context, ptr %top, ptr %function) alwaysinline nounwind {
  %stack = getelementptr i8, ptr %top, i64 -$RETURN_ADDRESS_BYTES
  store ptr %stack, ptr %context
  %instruction = getelementptr ptr, ptr %context, i64 1
  store ptr %function, ptr %instruction
  ret void
}

; The top bits of Knuth's linear congruential generator.
define internal i64 @random_below_32(ptr %block) alwaysinline nounwind {
  %old = load i64, ptr %block->random
  %product = mul i64 %old, 6364136223846793005
  %new = add i64 %product, 1442695040888963407
  store i64 %new, ptr %block->random
  %top = lshr i64 %new, 59
  ret i64 %top
}
