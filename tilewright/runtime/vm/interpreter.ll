; The interpreter of the instructions in bytecode.py. It holds no globals, and needs only libc.
;
; support.py fills in the names that start with a dollar sign.

declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @munmap(ptr, i64)
declare i32 @madvise(ptr, i64, i32)
declare ptr @memcpy(ptr, ptr, i64)
declare i128 @llvm.smin.i128(i128, i128)
declare i128 @llvm.smax.i128(i128, i128)

; Runs a routine. Returns 0, the number of a fault, STEP_FAILED or FOR_DEVICE.
define i64 @$INTERPRET(ptr %frame, ptr %routine) nounwind {
entry:
  br label %fetch
advance:
  %after = getelementptr i64, ptr %at, i64 4
  br label %fetch
fetch:
  %at = phi ptr [%routine, %entry], [%after, %advance], [%chosen, %branch], [%behind, %call]
  %instruction = load [4 x i64], ptr %at
  %op = extractvalue [4 x i64] %instruction, 0
  %a = extractvalue [4 x i64] %instruction, 1
  %b = extractvalue [4 x i64] %instruction, 2
  %c = extractvalue [4 x i64] %instruction, 3
  %ra = getelementptr i64, ptr %frame, i64 %a
  %rb = getelementptr i64, ptr %frame, i64 %b
  %rc = getelementptr i64, ptr %frame, i64 %c
  %is.ours = icmp sge i64 %op, 0
  br i1 %is.ours, label %decode, label %ask
ask:
  %asked.at = getelementptr i64, ptr %frame, i64 $ASKED
  store ptr %at, ptr %asked.at
  ret i64 $FOR_DEVICE
decode:
  switch i64 %op, label %compute [
    i64 $STOP, label %stop  i64 $SET, label %write  i64 $MOVE, label %move  i64 $LOAD, label %load
    i64 $BRANCH, label %branch  i64 $ALLOCATE, label %allocate  i64 $RELEASE, label %release
    i64 $COPY, label %copy  i64 $LAUNCH, label %call  i64 $WAIT, label %advance  i64 $NOW, label %now
  ]
stop:
  ret i64 %a
move:
  %moved = load i64, ptr %rb
  br label %write
load:
  %address = load ptr, ptr %rb
  %loaded = call i64 @load(ptr %address, i64 %c)
  br label %write
compute:
  %left = load i64, ptr %rb
  %right = load i64, ptr %rc
  %computed = call i64 @compute(ptr %frame, i64 %op, i64 %left, i64 %right)
  br label %write
now:
  %time = call i64 @nanoseconds()
  br label %write
allocate:
  %wanted = load i64, ptr %rb
  %allocated = call i64 @allocate(i64 %wanted, i64 %c)
  br label %write
write:
  %value = phi i64 [%b, %decode], [%moved, %move], [%loaded, %load], [%computed, %compute],
    [%time, %now], [%allocated, %allocate]
  store i64 %value, ptr %ra
  br label %advance
branch:
  %x = load i64, ptr %ra
  %y = load i64, ptr %rb
  %taken = icmp sge i64 %x, %y
  %distance = select i1 %taken, i64 %c, i64 4
  %chosen = getelementptr i64, ptr %at, i64 %distance
  br label %fetch
release:
  %block = load ptr, ptr %ra
  %none = icmp eq ptr %block, null
  br i1 %none, label %advance, label %unmap
unmap:
  %held = load i64, ptr %rb
  call i32 @munmap(ptr %block, i64 %held)
  br label %advance
copy:
  %to = load ptr, ptr %ra
  %from = load ptr, ptr %rb
  %bytes = load i64, ptr %rc
  call ptr @memcpy(ptr %to, ptr %from, i64 %bytes)
  br label %advance
call:
  %arguments = getelementptr i64, ptr %at, i64 4
  %behind = getelementptr [3 x i64], ptr %arguments, i64 %c
  %succeeded = call i1 @call(ptr %frame, i64 %a, i64 %b, i64 %c, ptr %arguments)
  br i1 %succeeded, label %fetch, label %failed
failed:
  ret i64 $STEP_FAILED
}

; Unless CLOCK is null, it is a table to which the nanoseconds of each step are added.
define internal i1 @call(ptr %frame, i64 %number, i64 %step, i64 %count, ptr %arguments) nounwind {
entry:
  %step.at = getelementptr i64, ptr %frame, i64 $STEP
  %gathered.at = getelementptr i64, ptr %frame, i64 $GATHERED
  store i64 %step, ptr %step.at
  %gathered = load ptr, ptr %gathered.at
  br label %next
next:
  %n = phi i64 [0, %entry], [%n.next, %gather]
  %more = icmp slt i64 %n, %count
  br i1 %more, label %gather, label %find
gather:
  %argument.at = getelementptr [3 x i64], ptr %arguments, i64 %n
  %argument = load [3 x i64], ptr %argument.at
  %first = extractvalue [3 x i64] %argument, 0
  %offset = extractvalue [3 x i64] %argument, 1
  %third = extractvalue [3 x i64] %argument, 2
  %base.at = getelementptr i64, ptr %frame, i64 %first
  %added.at = getelementptr i64, ptr %frame, i64 %third
  %base = load i64, ptr %base.at
  %added = load i64, ptr %added.at
  %fixed = add i64 %base, %offset
  %value = add i64 %fixed, %added
  %value.at = getelementptr i64, ptr %gathered, i64 %n
  store i64 %value, ptr %value.at
  %n.next = add i64 %n, 1
  br label %next
find:
  %kernels.at = getelementptr i64, ptr %frame, i64 $KERNELS
  %clock.at = getelementptr i64, ptr %frame, i64 $CLOCK
  %kernels = load ptr, ptr %kernels.at
  %kernel.at = getelementptr ptr, ptr %kernels, i64 %number
  %kernel = load ptr, ptr %kernel.at
  %clock = load ptr, ptr %clock.at
  %untimed = icmp eq ptr %clock, null
  br i1 %untimed, label %plain, label %timed
plain:
  %plain.status = call i32 %kernel(ptr %frame, ptr %gathered)
  br label %done
timed:
  %start = call i64 @nanoseconds()
  %timed.status = call i32 %kernel(ptr %frame, ptr %gathered)
  %end = call i64 @nanoseconds()
  %elapsed = sub i64 %end, %start
  %counted = call i64 @llvm.smax.i64(i64 %elapsed, i64 1)
  %time.at = getelementptr i64, ptr %clock, i64 %step
  %earlier = load i64, ptr %time.at
  %total = add i64 %earlier, %counted
  store i64 %total, ptr %time.at
  br label %done
done:
  %status = phi i32 [%plain.status, %plain], [%timed.status, %timed]
  %succeeded = icmp eq i32 %status, 0
  ret i1 %succeeded
}

; In 128 bits, where nothing can overflow.
define internal i64 @compute(ptr %frame, i64 %op, i64 %a, i64 %b) nounwind {
entry:
  %x = sext i64 %a to i128
  %y = sext i64 %b to i128
  switch i64 %op, label %divisor [
    i64 $ADD, label %add  i64 $MULTIPLY, label %multiply  i64 $MIN, label %min  i64 $MAX, label %max
  ]
add:
  %sum = add i128 %x, %y
  br label %clamp
multiply:
  %product = mul i128 %x, %y
  br label %clamp
min:
  %smaller = call i64 @llvm.smin.i64(i64 %a, i64 %b)
  ret i64 %smaller
max:
  %larger = call i64 @llvm.smax.i64(i64 %a, i64 %b)
  ret i64 %larger
divisor:
  %positive = icmp sgt i64 %b, 0
  br i1 %positive, label %divide, label %zero
zero:
  ret i64 0
divide:
  %truncated = sdiv i64 %a, %b
  %rest = srem i64 %a, %b
  %borrow = lshr i64 %rest, 63
  %borrowed = mul i64 %borrow, %b
  %quotient = sub i64 %truncated, %borrow
  %remainder = add i64 %rest, %borrowed
  %is.division = icmp eq i64 %op, $DIVIDE
  %divided = select i1 %is.division, i64 %quotient, i64 %remainder
  ret i64 %divided
clamp:
  %exact = phi i128 [%sum, %add], [%product, %multiply]
  %capped = call i128 @llvm.smin.i128(i128 %exact, i128 $MAX_VALUE)
  %clamped = call i128 @llvm.smax.i128(i128 %capped, i128 -$MAX_VALUE)
  %result = trunc i128 %clamped to i64
  %fits = icmp eq i128 %clamped, %exact
  br i1 %fits, label %done, label %overflow
overflow:
  %overflow.at = getelementptr i64, ptr %frame, i64 $OVERFLOW
  store i64 1, ptr %overflow.at
  br label %done
done:
  ret i64 %result
}

; The address need not be aligned.
define internal i64 @load(ptr %address, i64 %width) nounwind {
  %word = alloca i64
  %is.signed = icmp slt i64 %width, 0
  %negated = sub i64 0, %width
  %bytes = select i1 %is.signed, i64 %negated, i64 %width
  store i64 0, ptr %word
  call ptr @memcpy(ptr %word, ptr %address, i64 %bytes)
  %unsigned = load i64, ptr %word
  %bits = mul i64 %bytes, 8
  %unused = sub i64 64, %bits
  %high = shl i64 %unsigned, %unused
  %signed = ashr i64 %high, %unused
  %value = select i1 %is.signed, i64 %signed, i64 %unsigned
  ret i64 %value
}

; Working memory is in huge pages, which spare the TLB. Without them, a block takes memory only where it is written.
define internal i64 @allocate(i64 %bytes, i64 %huge) nounwind {
entry:
  %block = call ptr @mmap(ptr null, i64 %bytes, i32 3, i32 $PRIVATE_AND_ANONYMOUS, i32 -1, i64 0)  ; Read and write
  %address = ptrtoint ptr %block to i64
  %refused = icmp eq i64 %address, -1
  br i1 %refused, label %nothing, label %advise
nothing:
  ret i64 0
advise:
  %is.huge = icmp ne i64 %huge, 0
  %advice = select i1 %is.huge, i32 14, i32 15  ; MADV_HUGEPAGE, MADV_NOHUGEPAGE
  call i32 @madvise(ptr %block, i64 %bytes, i32 %advice)
  ret i64 %address
}
