; The thread pool.
;
; It holds no mutable globals, and needs only libc and pthreads. runtime/abi.py describes the records that it
; shares with Python and with kernels. The machine-specific @pause, @get_mode and @set_mode are appended by
; support.py. Workers take the caller's floating-point mode, so that a result does not depend on which thread made it.
;
; A parallel loop gives each thread one contiguous range, so that a thread meets the same data from kernel to
; kernel. A thread that has finished its own range takes pieces of the others', so a slow or sleeping thread
; delays nobody. `epoch` is odd while a loop is open. A worker counts itself into `active` and then reads `epoch`
; again; the caller closes the loop and then waits for `active` to reach zero. So no worker can be late into a loop
; that has ended, and the caller never waits for a worker that has not joined.

%Context = type { ptr, ptr, ptr, i64, ptr }  ; parallel_for, scratch, thread scratch, its stride, pool
%Job = type { i64, ptr, ptr, i64, ptr, i64, [10 x i64] }  ; epoch, task, closure, grain, context, float mode
%Slot = type { i64, i64, i64, ptr, i64, [11 x i64] }  ; next, end, pthread, pool, thread number
; Groups that different threads write lie 128 bytes apart.
%Pool = type {
  %Job,
  i64, i64, [14 x i64],  ; 1: active, 2: status
  i64, i64, i64, [13 x i64],  ; 4: sleepers, 5: stop, 6: threads
  i64, [15 x i64],  ; 8: busy
  [16 x i64], [16 x i64],  ; 10: mutex, 11: condition
  [0 x %Slot]
}

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_destroy(ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_destroy(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)

; Runs `task` over [begin, end). While another caller has the pool, this one works alone.
define i32 @tw_parallel_for(ptr %context, ptr %task, ptr %closure, i64 %begin, i64 %end) nounwind {
entry:
  %pool.at = getelementptr %Context, ptr %context, i64 0, i32 4
  %pool = load ptr, ptr %pool.at
  %count = sub i64 %end, %begin
  %has.pool = icmp ne ptr %pool, null
  %several = icmp sgt i64 %count, 1
  %worthwhile = and i1 %has.pool, %several
  br i1 %worthwhile, label %claim, label %alone
claim:
  %busy = getelementptr %Pool, ptr %pool, i64 0, i32 8
  %was.busy = atomicrmw xchg ptr %busy, i64 1 acquire
  %free = icmp eq i64 %was.busy, 0
  br i1 %free, label %describe, label %alone
alone:
  %scratch.at = getelementptr %Context, ptr %context, i64 0, i32 2
  %scratch = load ptr, ptr %scratch.at
  %own.status = call i32 %task(ptr %closure, i64 %begin, i64 %end, ptr %scratch)
  ret i32 %own.status
describe:
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %threads = load i64, ptr %threads.at
  %pieces = mul i64 %threads, 16
  %piece = sdiv i64 %count, %pieces
  %grain = call i64 @llvm.smax.i64(i64 %piece, i64 1)
  %mode = call i64 @get_mode()
  br label %share
share:
  %t = phi i64 [0, %describe], [%t.next, %share]
  %from = phi i64 [%begin, %describe], [%to, %share]
  %t.next = add i64 %t, 1
  %scaled = mul i64 %count, %t.next
  %covered = sdiv i64 %scaled, %threads
  %to = add i64 %begin, %covered
  %next.at = getelementptr %Pool, ptr %pool, i64 0, i32 12, i64 %t, i32 0
  %end.at = getelementptr %Pool, ptr %pool, i64 0, i32 12, i64 %t, i32 1
  store i64 %from, ptr %next.at
  store i64 %to, ptr %end.at
  %unshared = icmp slt i64 %t.next, %threads
  br i1 %unshared, label %share, label %open
open:
  %task.at = getelementptr %Job, ptr %pool, i64 0, i32 1
  %closure.at = getelementptr %Job, ptr %pool, i64 0, i32 2
  %grain.at = getelementptr %Job, ptr %pool, i64 0, i32 3
  %context.at = getelementptr %Job, ptr %pool, i64 0, i32 4
  %mode.at = getelementptr %Job, ptr %pool, i64 0, i32 5
  store ptr %task, ptr %task.at
  store ptr %closure, ptr %closure.at
  store i64 %grain, ptr %grain.at
  store ptr %context, ptr %context.at
  store i64 %mode, ptr %mode.at
  %opened = atomicrmw add ptr %pool, i64 1 seq_cst
  %sleepers.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %sleepers = load atomic i64, ptr %sleepers.at seq_cst, align 8
  %asleep = icmp ne i64 %sleepers, 0
  br i1 %asleep, label %wake, label %work
wake:
  call void @wake(ptr %pool)
  br label %work
work:
  call void @work(ptr %pool, i64 0)
  %closed = atomicrmw add ptr %pool, i64 1 seq_cst
  %active.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  br label %wait
wait:
  %spins = phi i64 [1, %work], [%spins.next, %rest]
  %active = load atomic i64, ptr %active.at seq_cst, align 8
  %finished = icmp eq i64 %active, 0
  br i1 %finished, label %leave, label %rest
rest:
  %yielded = call i1 @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  br label %wait
leave:
  %status.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %status = load i64, ptr %status.at
  store i64 0, ptr %status.at
  store atomic i64 0, ptr %busy release, align 8
  %narrow = trunc i64 %status to i32
  ret i32 %narrow
}

; Empties this thread's range of the open loop, and then each of the others'. Each piece is half of what is left, since
; taking one waits for all loads in flight, which a kernel that streams its weights feels.
define internal void @work(ptr %pool, i64 %me) nounwind {
entry:
  %task.at = getelementptr %Job, ptr %pool, i64 0, i32 1
  %closure.at = getelementptr %Job, ptr %pool, i64 0, i32 2
  %grain.at = getelementptr %Job, ptr %pool, i64 0, i32 3
  %context.at = getelementptr %Job, ptr %pool, i64 0, i32 4
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %task = load ptr, ptr %task.at
  %closure = load ptr, ptr %closure.at
  %grain = load i64, ptr %grain.at
  %context = load ptr, ptr %context.at
  %threads = load i64, ptr %threads.at
  %all.at = getelementptr %Context, ptr %context, i64 0, i32 2
  %stride.at = getelementptr %Context, ptr %context, i64 0, i32 3
  %all = load ptr, ptr %all.at
  %stride = load i64, ptr %stride.at
  %mine = mul i64 %stride, %me
  %scratch = getelementptr i8, ptr %all, i64 %mine
  br label %visit
visit:
  %visited = phi i64 [0, %entry], [%visited.next, %empty]
  %unwrapped = add i64 %me, %visited
  %owner = urem i64 %unwrapped, %threads
  %next.at = getelementptr %Pool, ptr %pool, i64 0, i32 12, i64 %owner, i32 0
  %end.at = getelementptr %Pool, ptr %pool, i64 0, i32 12, i64 %owner, i32 1
  %end = load i64, ptr %end.at
  br label %look
look:
  %next = load atomic i64, ptr %next.at monotonic, align 8
  %some = icmp slt i64 %next, %end
  br i1 %some, label %take, label %empty
take:
  %left = sub i64 %end, %next
  %half = lshr i64 %left, 1
  %piece = call i64 @llvm.smax.i64(i64 %half, i64 %grain)
  %from = atomicrmw add ptr %next.at, i64 %piece monotonic
  %got = icmp slt i64 %from, %end
  br i1 %got, label %run, label %empty
run:
  %past = add i64 %from, %piece
  %to = call i64 @llvm.smin.i64(i64 %past, i64 %end)
  %status = call i32 %task(ptr %closure, i64 %from, i64 %to, ptr %scratch)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %report, label %look
report:
  %status.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %wide = zext i32 %status to i64
  store atomic i64 %wide, ptr %status.at monotonic, align 8
  br label %look
empty:
  %visited.next = add i64 %visited, 1
  %others = icmp slt i64 %visited.next, %threads
  br i1 %others, label %visit, label %done
done:
  ret void
}

; A worker spins for half a millisecond after its last loop, which bridges the gaps between kernels, then sleeps.
define internal ptr @worker(ptr %slot) nounwind {
entry:
  %pool.at = getelementptr %Slot, ptr %slot, i64 0, i32 3
  %me.at = getelementptr %Slot, ptr %slot, i64 0, i32 4
  %pool = load ptr, ptr %pool.at
  %me = load i64, ptr %me.at
  %active.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %stop.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  br label %idle
idle:
  %seen = phi i64 [0, %entry], [%epoch, %changed], [%epoch, %part], [%seen, %doze]
  %since = call i64 @nanoseconds()
  br label %poll
poll:
  %spins = phi i64 [1, %idle], [%spins.next, %rest], [%spins.next, %clock]
  %epoch = load atomic i64, ptr %pool acquire, align 8
  %same = icmp eq i64 %epoch, %seen
  br i1 %same, label %rest, label %changed
rest:
  %yielded = call i1 @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  br i1 %yielded, label %clock, label %poll
clock:
  %now = call i64 @nanoseconds()
  %waited = sub i64 %now, %since
  %tired = icmp sgt i64 %waited, 500000
  br i1 %tired, label %doze, label %poll
doze:
  call void @sleep_while(ptr %pool, i64 %seen)
  br label %idle
changed:
  %stop = load atomic i64, ptr %stop.at monotonic, align 8
  %stopped = icmp ne i64 %stop, 0
  %is.open = trunc i64 %epoch to i1
  %act = or i1 %is.open, %stopped
  br i1 %act, label %decide, label %idle
decide:
  br i1 %stopped, label %exit, label %join
join:
  %joined = atomicrmw add ptr %active.at, i64 1 seq_cst
  %again = load atomic i64, ptr %pool seq_cst, align 8
  %in.time = icmp eq i64 %again, %epoch
  br i1 %in.time, label %help, label %part
help:
  %mode.at = getelementptr %Job, ptr %pool, i64 0, i32 5
  %mode = load i64, ptr %mode.at
  call void @set_mode(i64 %mode)
  call void @work(ptr %pool, i64 %me)
  br label %part
part:
  %parted = atomicrmw sub ptr %active.at, i64 1 seq_cst
  br label %idle
exit:
  ret ptr null
}

; One turn of a spin loop. Every so often it offers the core to other threads, and then returns true.
define internal i1 @relax(i64 %spins) nounwind {
  %phase = and i64 %spins, 255
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %yield, label %spin
yield:
  call i32 @sched_yield()
  ret i1 true
spin:
  call void @pause()
  ret i1 false
}

define internal void @sleep_while(ptr %pool, i64 %seen) nounwind {
entry:
  %sleepers = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 10
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 11
  call i32 @pthread_mutex_lock(ptr %mutex)
  %more = atomicrmw add ptr %sleepers, i64 1 seq_cst
  br label %check
check:
  %epoch = load atomic i64, ptr %pool seq_cst, align 8
  %same = icmp eq i64 %epoch, %seen
  br i1 %same, label %wait, label %awake
wait:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %check
awake:
  %fewer = atomicrmw sub ptr %sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret void
}

define internal void @wake(ptr %pool) nounwind {
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 10
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 11
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  ret void
}

; Starts the workers of a zeroed pool. If the system refuses a thread, the pool makes do with those that it has.
define void @tw_pool_start(ptr %pool, i64 %threads) nounwind {
entry:
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 10
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 11
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  br label %next
next:
  %t = phi i64 [1, %entry], [%t.next, %create]
  %more = icmp slt i64 %t, %threads
  br i1 %more, label %create, label %done
create:
  %slot = getelementptr %Pool, ptr %pool, i64 0, i32 12, i64 %t
  %handle.at = getelementptr %Slot, ptr %slot, i64 0, i32 2
  %pool.at = getelementptr %Slot, ptr %slot, i64 0, i32 3
  %number.at = getelementptr %Slot, ptr %slot, i64 0, i32 4
  store ptr %pool, ptr %pool.at
  store i64 %t, ptr %number.at
  %error = call i32 @pthread_create(ptr %handle.at, ptr null, ptr @worker, ptr %slot)
  %t.next = add i64 %t, 1
  %created = icmp eq i32 %error, 0
  br i1 %created, label %next, label %done
done:
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  store i64 %t, ptr %threads.at
  ret void
}

define void @tw_pool_stop(ptr %pool) nounwind {
entry:
  %stop.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %threads = load i64, ptr %threads.at
  store atomic i64 1, ptr %stop.at seq_cst, align 8
  %changed = atomicrmw add ptr %pool, i64 2 seq_cst
  call void @wake(ptr %pool)
  br label %next
next:
  %t = phi i64 [1, %entry], [%t.next, %join]
  %more = icmp slt i64 %t, %threads
  br i1 %more, label %join, label %done
join:
  %handle.at = getelementptr %Pool, ptr %pool, i64 0, i32 12, i64 %t, i32 2
  %handle = load i64, ptr %handle.at
  call i32 @pthread_join(i64 %handle, ptr null)
  %t.next = add i64 %t, 1
  br label %next
done:
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 10
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 11
  call i32 @pthread_cond_destroy(ptr %condition)
  call i32 @pthread_mutex_destroy(ptr %mutex)
  ret void
}

define internal i64 @nanoseconds() nounwind {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 $MONOTONIC, ptr %time)
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %fraction
  ret i64 %total
}
