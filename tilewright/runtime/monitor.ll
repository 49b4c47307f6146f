; Keeps watch over mapped files, for `mapping.py` and for an export to C. It is for Linux on x86-64 and AArch64, whose
; structures agree in the fields that it uses.
;
; Reading a page that has been cut from its file raises SIGBUS. For a monitored mapping the handler puts zeros in its
; place and marks it as lost, so that the call ends and its result can be refused. Any other SIGBUS goes where it would
; have gone. A monitor is never freed, only used again, so the handler can walk the list without a lock.

%Monitor = type {
  ptr, i64, i64,  ; 0: the next monitor, 1: the mapping's address or 0, 2: its size
  i32, i32, i32, i32  ; 3: the file's descriptor, 4: whether the monitor is in use, 5: lost, 6: detached
}
%SignalAction = type { ptr, [16 x i64], i32, ptr }  ; handler, mask, flags, restorer

@monitors = internal global ptr null
@handler.once = internal global i32 0
@earlier.action = internal global %SignalAction zeroinitializer

declare ptr @calloc(i64, i64)
declare i32 @close(i32)
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare ptr @mremap(ptr, i64, i64, i32, ...)
declare i32 @munmap(ptr, i64)
declare i32 @pthread_once(ptr, ptr)
declare i32 @raise(i32)
declare i32 @sigaction(i32, ptr, ptr)
declare i64 @syscall(i64, ...)

; Takes over the descriptor. Returns null if there is no memory.
define ptr @tw_monitor(ptr %start, i64 %bytes, i32 %file) nounwind {
entry:
  call i32 @pthread_once(ptr @handler.once, ptr @install_handler)
  br label %next
next:
  %link = phi ptr [@monitors, %entry], [%found, %claim], [%link, %append]
  %found = load atomic ptr, ptr %link acquire, align 8
  %at.end = icmp eq ptr %found, null
  br i1 %at.end, label %allocate, label %claim
allocate:
  %new = call ptr @calloc(i64 1, i64 40)
  %refused = icmp eq ptr %new, null
  br i1 %refused, label %failed, label %append
append:  ; If another thread has been quicker, the new monitor goes behind that one's.
  %tail = phi ptr [%link, %allocate], [%other, %later]
  %exchange = cmpxchg ptr %tail, ptr null, ptr %new acq_rel acquire
  %other = extractvalue { ptr, i1 } %exchange, 0
  %appended = extractvalue { ptr, i1 } %exchange, 1
  br i1 %appended, label %next, label %later
later:
  br label %append
claim:
  %used.at = getelementptr %Monitor, ptr %found, i64 0, i32 4
  %used = atomicrmw xchg ptr %used.at, i32 1 acquire
  %taken = icmp ne i32 %used, 0
  br i1 %taken, label %next, label %fill
fill:
  %start.at = getelementptr %Monitor, ptr %found, i64 0, i32 1
  %bytes.at = getelementptr %Monitor, ptr %found, i64 0, i32 2
  %file.at = getelementptr %Monitor, ptr %found, i64 0, i32 3
  %lost.at = getelementptr %Monitor, ptr %found, i64 0, i32 5
  %detached.at = getelementptr %Monitor, ptr %found, i64 0, i32 6
  store i64 %bytes, ptr %bytes.at
  store i32 %file, ptr %file.at
  store i32 0, ptr %lost.at
  store i32 0, ptr %detached.at
  store atomic ptr %start, ptr %start.at release, align 8
  ret ptr %found
failed:
  call i32 @close(i32 %file)
  ret ptr null
}

; Before the mapping goes.
define void @tw_unmonitor(ptr %monitor) nounwind {
  %start.at = getelementptr %Monitor, ptr %monitor, i64 0, i32 1
  %file.at = getelementptr %Monitor, ptr %monitor, i64 0, i32 3
  %used.at = getelementptr %Monitor, ptr %monitor, i64 0, i32 4
  store atomic i64 0, ptr %start.at seq_cst, align 8
  %file = load i32, ptr %file.at
  call i32 @close(i32 %file)
  store atomic i32 0, ptr %used.at release, align 4
  ret void
}

; 0 if the mapping is lost, and 1 if it is detached. Otherwise the upper half changes when the file is written, and the
; lower half also when it is renamed, deleted, or given another mode or its old time.
define i64 @tw_stamp(ptr %monitor) nounwind {
entry:
  %status = alloca [18 x i64]
  %lost.at = getelementptr %Monitor, ptr %monitor, i64 0, i32 5
  %lost = load atomic i32, ptr %lost.at seq_cst, align 4
  %detached.at = getelementptr %Monitor, ptr %monitor, i64 0, i32 6
  %detached = load atomic i32, ptr %detached.at seq_cst, align 4
  %either = or i32 %lost, %detached
  %apart = icmp ne i32 %either, 0
  br i1 %apart, label %constant, label %ask
constant:
  %whole = icmp eq i32 %lost, 0
  %known = zext i1 %whole to i64
  ret i64 %known
ask:  ; Older C libraries export no fstat.
  %file.at = getelementptr %Monitor, ptr %monitor, i64 0, i32 3
  %file = load i32, ptr %file.at
  %wide = sext i32 %file to i64
  %result = call i64 (i64, ...) @syscall(i64 $FSTAT, i64 %wide, ptr %status)
  %answered = icmp eq i64 %result, 0
  br i1 %answered, label %mix, label %unknown
unknown:
  ret i64 2
mix:
  %size.at = getelementptr i64, ptr %status, i64 6
  %size = load i64, ptr %size.at
  %modified.at = getelementptr i64, ptr %status, i64 11
  %changed.at = getelementptr i64, ptr %status, i64 13
  %modified = call i64 @hash_time(ptr %modified.at, i64 %size)
  %changed = call i64 @hash_time(ptr %changed.at, i64 %size)
  %upper = shl i64 %modified, 32
  %stamp = or i64 %upper, %changed
  ret i64 %stamp
}

; In 32 bits, and never 0.
define internal i64 @hash_time(ptr %time, i64 %size) nounwind {
  %seconds = load i64, ptr %time
  %nanoseconds.at = getelementptr i64, ptr %time, i64 1
  %nanoseconds = load i64, ptr %nanoseconds.at
  %whole = mul i64 %seconds, 1000000000
  %moment = add i64 %whole, %nanoseconds
  %spread = mul i64 %size, u0xD1B54A32D192ED03
  %sum = add i64 %moment, %spread
  %mixed = mul i64 %sum, u0x9E3779B97F4A7C15
  %upper = lshr i64 %mixed, 32
  %hash = or i64 %upper, 1
  ret i64 %hash
}

; Puts a private copy in the place of the mapping, in one step for the threads that are reading it. Or else loses it.
define void @tw_detach(ptr %monitor) nounwind {
entry:
  %start.at = getelementptr %Monitor, ptr %monitor, i64 0, i32 1
  %bytes.at = getelementptr %Monitor, ptr %monitor, i64 0, i32 2
  %start = load ptr, ptr %start.at
  %bytes = load i64, ptr %bytes.at
  %copy = call ptr @mmap(ptr null, i64 %bytes, i32 3, i32 34, i32 -1, i64 0)  ; Read and write; private, anonymous
  %refused = icmp eq ptr %copy, inttoptr (i64 -1 to ptr)
  br i1 %refused, label %failed, label %move
move:
  call ptr @memcpy(ptr %copy, ptr %start, i64 %bytes)
  %moved = call ptr (ptr, i64, i64, i32, ...) @mremap(ptr %copy, i64 %bytes, i64 %bytes, i32 3, ptr %start)  ; Fixed
  %in.place = icmp eq ptr %moved, %start
  br i1 %in.place, label %done, label %discard
discard:
  call i32 @munmap(ptr %copy, i64 %bytes)
  br label %failed
failed:
  call void @tw_lose(ptr %monitor)
  ret void
done:
  %detached.at = getelementptr %Monitor, ptr %monitor, i64 0, i32 6
  store atomic i32 1, ptr %detached.at seq_cst, align 4
  ret void
}

define void @tw_lose(ptr %monitor) nounwind {
  %lost.at = getelementptr %Monitor, ptr %monitor, i64 0, i32 5
  store atomic i32 1, ptr %lost.at seq_cst, align 4
  ret void
}

define internal void @install_handler() nounwind {
  %action = alloca %SignalAction
  ; SA_ONSTACK | SA_SIGINFO
  store %SignalAction { ptr @on_bus_error, [16 x i64] zeroinitializer, i32 u0x8000004, ptr null }, ptr %action
  call i32 @sigaction(i32 7, ptr %action, ptr @earlier.action)  ; SIGBUS
  ret void
}

define internal void @on_bus_error(i32 %signal, ptr %details, ptr %context) nounwind {
entry:
  %code.at = getelementptr i8, ptr %details, i64 8
  %code = load i32, ptr %code.at
  %address.at = getelementptr i8, ptr %details, i64 16
  %address = load i64, ptr %address.at
  %is.fault = icmp sgt i32 %code, 0  ; Otherwise somebody has sent it.
  br i1 %is.fault, label %next, label %pass.on
next:
  %link = phi ptr [@monitors, %entry], [%monitor, %compare]
  %monitor = load atomic ptr, ptr %link acquire, align 8
  %at.end = icmp eq ptr %monitor, null
  br i1 %at.end, label %pass.on, label %compare
compare:
  %start.at = getelementptr %Monitor, ptr %monitor, i64 0, i32 1
  %bytes.at = getelementptr %Monitor, ptr %monitor, i64 0, i32 2
  %start = load atomic i64, ptr %start.at acquire, align 8
  %bytes = load i64, ptr %bytes.at
  %offset = sub i64 %address, %start
  %within = icmp ult i64 %offset, %bytes
  %active = icmp ne i64 %start, 0
  %ours = and i1 %within, %active
  br i1 %ours, label %blank, label %next
blank:
  call void @tw_lose(ptr %monitor)
  %place = inttoptr i64 %start to ptr
  %zeros = call ptr @mmap(ptr %place, i64 %bytes, i32 1, i32 50, i32 -1, i64 0)  ; Read; private, fixed, anonymous
  %mended = icmp eq ptr %zeros, %place
  br i1 %mended, label %done, label %pass.on
pass.on:
  %earlier = load ptr, ptr @earlier.action
  %is.function = icmp ugt ptr %earlier, inttoptr (i64 1 to ptr)  ; Neither SIG_DFL nor SIG_IGN
  br i1 %is.function, label %call, label %repeat
call:
  call void %earlier(i32 %signal, ptr %details, ptr %context)
  br label %done
repeat:
  call i32 @sigaction(i32 %signal, ptr @earlier.action, ptr null)
  call i32 @raise(i32 %signal)
  br label %done
done:
  ret void
}
