; The routines that have only one form, whatever the size and type of their operands.

; The address must lie in what one of the parameters from `first` to `last` grants.
define void @tw_check_global(ptr %thread, ptr %pointer, i64 %bytes, i64 %alignment, i64 %first, i64 %last) nounwind {
entry:
  %block = load ptr, ptr %thread->block
  %arguments = load ptr, ptr %block->arguments
  %address = ptrtoint ptr %pointer to i64
  br label %try
try:
  %index = phi i64 [%first, %entry], [%following, %next]
  %pair = getelementptr [2 x i64], ptr %arguments, i64 %index
  %grant = load [2 x i64], ptr %pair
  %base = extractvalue [2 x i64] %grant, 0
  %size = extractvalue [2 x i64] %grant, 1
  %offset = sub i64 %address, %base
  %end = call i64 @llvm.uadd.sat.i64(i64 %offset, i64 %bytes)
  %inside = icmp ule i64 %end, %size
  br i1 %inside, label %found, label %missed
missed:
  %outside = icmp eq i64 %index, %last
  %known = icmp eq i64 %first, %last
  %parameter = select i1 %known, i64 %first, i64 -1
  stop if %outside: $GLOBAL_RANGE, %address, %bytes, %parameter
  br label %next
next:
  %following = add i64 %index, 1
  br label %try
found:
  %mask = sub i64 %alignment, 1
  %low = and i64 %address, %mask
  %misaligned = icmp ne i64 %low, 0
  stop if %misaligned: $GLOBAL_ALIGNMENT, %address, %alignment
  ret void
}

; `land` will be called on `target`, with what the thread's cell holds now, once the thread waits for it.
define void @tw_defer(ptr %thread, i64 %queue, ptr %land, ptr %target) nounwind {
  %copy = load ptr, ptr %thread->next_copy
  %following = getelementptr $COPY, ptr %copy, i64 1
  %limit = load ptr, ptr %thread->copy_limit
  %full = icmp ugt ptr %following, %limit
  stop if %full: $TOO_MANY_COPIES
  store ptr %following, ptr %thread->next_copy
  call void @llvm.memcpy.p0.p0.i64(ptr %copy->data, ptr %thread->cell, i64 16, i1 false)
  store ptr %target, ptr %copy->target
  store ptr %land, ptr %copy->land
  store i64 %queue, ptr %copy->queue
  store i64 0, ptr %copy->age
  ret void
}

define void @tw_commit(ptr %thread, i64 %queue) nounwind {
entry:
  %first = load ptr, ptr %thread->first_copy
  %end = load ptr, ptr %thread->next_copy
  br label %test
test:
  %copy = phi ptr [%first, %entry], [%following, %next]
  %more = icmp ne ptr %copy, %end
  br i1 %more, label %next, label %done
next:
  %own = load i64, ptr %copy->queue
  %same = icmp eq i64 %own, %queue
  %step = zext i1 %same to i64
  %before = load i64, ptr %copy->age
  %after = add i64 %before, %step
  store i64 %after, ptr %copy->age
  %following = getelementptr $COPY, ptr %copy, i64 1
  br label %test
done:
  ret void
}

; All groups of a queue land, but for the latest `spared`.
define void @tw_land(ptr %thread, i64 %queue, i64 %spared) nounwind {
entry:
  %first = load ptr, ptr %thread->first_copy
  %end = load ptr, ptr %thread->next_copy
  br label %test
test:
  %copy = phi ptr [%first, %entry], [%following, %now], [%following, %later]
  %kept = phi ptr [%first, %entry], [%kept, %now], [%behind, %later]
  %following = getelementptr $COPY, ptr %copy, i64 1
  %more = icmp ne ptr %copy, %end
  br i1 %more, label %next, label %done
next:
  %own = load i64, ptr %copy->queue
  %age = load i64, ptr %copy->age
  %same = icmp eq i64 %own, %queue
  %old = icmp sgt i64 %age, %spared
  %due = and i1 %same, %old
  br i1 %due, label %now, label %later
now:
  call void @llvm.memcpy.p0.p0.i64(ptr %thread->cell, ptr %copy->data, i64 16, i1 false)
  %target = load ptr, ptr %copy->target
  %land = load ptr, ptr %copy->land
  call void %land(ptr %thread, ptr %target, i64 1)
  br label %test
later:
  %whole = load $COPY, ptr %copy
  store $COPY %whole, ptr %kept
  %behind = getelementptr $COPY, ptr %kept, i64 1
  br label %test
done:
  store ptr %kept, ptr %thread->next_copy
  ret void
}

; cvt.rna.tf32.f32: to ten bits of fraction, with ties away from zero.
define i32 @tw_round_to_tf32(float %value) nounwind {
  %bits = bitcast float %value to i32
  %raised = add i32 %bits, 4096
  %nan = fcmp uno float %value, 0.0
  %chosen = select i1 %nan, i32 2147483647, i32 %raised
  %rounded = and i32 %chosen, -8192
  ret i32 %rounded
}
