; The mapped weights. Runs keep watch over their file as runtime/mapping.py does, with the same monitor.ll.

declare i32 @open(ptr, i32, ...)
declare i32 @close(i32)
declare i64 @lseek(i32, i64, i32)
declare hidden ptr @tw_monitor(ptr, i64, i32)
declare hidden void @tw_unmonitor(ptr)
declare hidden i64 @tw_stamp(ptr)
declare hidden void @tw_detach(ptr)
declare hidden void @tw_lose(ptr)

; Maps the variant's part of the file, and checks it. Returns a status.
define internal i32 @map_weights(ptr %handle, ptr %path) nounwind {
entry:
  %variant = call ptr @variant(ptr %handle)
  %v = load %Variant, ptr %variant
  %offset = extractvalue %Variant %v, 9
  %bytes = extractvalue %Variant %v, 10
  %file = call i32 (ptr, i32, ...) @open(ptr %path, i32 524288)  ; O_RDONLY | O_CLOEXEC
  %missing = icmp slt i32 %file, 0
  br i1 %missing, label %unreadable, label %measure
measure:
  %length = call i64 @lseek(i32 %file, i64 0, i32 2)  ; SEEK_END
  %whole = icmp eq i64 %length, $FILE_BYTES
  br i1 %whole, label %map, label %give.up
map:
  %weights = call ptr @mmap(ptr null, i64 %bytes, i32 1, i32 1, i32 %file, i64 %offset)  ; PROT_READ, MAP_SHARED
  %refused = icmp eq ptr %weights, inttoptr (i64 -1 to ptr)
  br i1 %refused, label %give.up, label %keep
give.up:
  %why = phi i32 [$TW_WRONG_WEIGHTS, %measure], [$TW_UNREADABLE_WEIGHTS, %map]
  call i32 @close(i32 %file)
  ret i32 %why
keep:
  %weights.at = getelementptr i64, ptr %handle, i64 $WEIGHTS_BASE
  store ptr %weights, ptr %weights.at
  %monitor = call ptr @tw_monitor(ptr %weights, i64 %bytes, i32 %file)
  %monitor.at = getelementptr %Handle, ptr %handle, i64 0, i32 7
  store ptr %monitor, ptr %monitor.at
  %no.monitor = icmp eq ptr %monitor, null
  br i1 %no.monitor, label %no.memory, label %choose
choose:
  %small = icmp ule i64 %bytes, $LARGEST_COPIED
  br i1 %small, label %copy, label %check
copy:
  call void @tw_detach(ptr %monitor)
  br label %check
check:
  %stamp = call i64 @tw_stamp(ptr %monitor)
  %trusted.at = getelementptr %Handle, ptr %handle, i64 0, i32 8
  store i64 %stamp, ptr %trusted.at
  %right = call i1 @weights_match(ptr %handle)
  %status = select i1 %right, i32 0, i32 $TW_WRONG_WEIGHTS
  ret i32 %status
no.memory:
  ret i32 $TW_OUT_OF_MEMORY
unreadable:
  ret i32 $TW_UNREADABLE_WEIGHTS
}

; `checksum` in interface.py.
define internal i1 @weights_match(ptr %handle) nounwind {
entry:
  %variant = call ptr @variant(ptr %handle)
  %v = load %Variant, ptr %variant
  %bytes = extractvalue %Variant %v, 10
  %expected = extractvalue %Variant %v, 11
  %weights.at = getelementptr i64, ptr %handle, i64 $WEIGHTS_BASE
  %weights = load ptr, ptr %weights.at
  br label %add
add:
  %at = phi i64 [0, %entry], [%at.next, %add]
  %sum = phi i64 [0, %entry], [%sum.next, %add]
  %word.at = getelementptr i8, ptr %weights, i64 %at
  %word = load i64, ptr %word.at
  %factor = or i64 %at, 1
  %placed = add i64 %word, %factor
  %mixed = mul i64 %placed, $SCRAMBLER
  %high = lshr i64 %mixed, 32
  %folded = xor i64 %mixed, %high
  %term = mul i64 %folded, %factor
  %sum.next = add i64 %sum, %term
  %at.next = add i64 %at, 8
  %more = icmp ult i64 %at.next, %bytes
  br i1 %more, label %add, label %compare
compare:
  %same = icmp eq i64 %sum.next, %expected
  ret i1 %same
}

; @run, unless the weights change before it ends. If their file was only touched, a model without state runs again.
define internal i32 @run_watched(ptr %handle, ptr %inputs, ptr %outputs) nounwind {
entry:
  %first = call i64 @check_weights(ptr %handle)
  br label %try
try:
  %before = phi i64 [%first, %entry], [%after, %doubt]
  %gone = icmp eq i64 %before, 0
  br i1 %gone, label %refuse, label %run
run:
  %status = call i32 @run(ptr %handle, ptr %inputs, ptr %outputs)
  %after = call i64 @check_weights(ptr %handle)
  %difference = xor i64 %before, %after
  %unwritten = icmp ult i64 %difference, u0x100000000
  %kept = icmp ne i64 %after, 0
  %sound = and i1 %unwritten, %kept
  br i1 %sound, label %done, label %doubt
doubt:
  %why.at = getelementptr %Handle, ptr %handle, i64 0, i32 5
  store ptr null, ptr %why.at
  br i1 $REPEATABLE, label %try, label %refuse
refuse:
  %monitor.at = getelementptr %Handle, ptr %handle, i64 0, i32 7
  %monitor = load ptr, ptr %monitor.at
  call void @tw_lose(ptr %monitor)
  ret i32 $TW_WRONG_WEIGHTS
done:
  ret i32 %status
}

; Returns the stamp under which the weights are right, or 0 if they are gone.
define internal i64 @check_weights(ptr %handle) nounwind {
entry:
  %monitor.at = getelementptr %Handle, ptr %handle, i64 0, i32 7
  %trusted.at = getelementptr %Handle, ptr %handle, i64 0, i32 8
  %monitor = load ptr, ptr %monitor.at
  %trusted = load i64, ptr %trusted.at
  %found = call i64 @tw_stamp(ptr %monitor)
  %same = icmp eq i64 %found, %trusted
  br i1 %same, label %done, label %look
look:
  %stamp = phi i64 [%found, %entry], [%detached, %detach]
  %known = phi i64 [%trusted, %entry], [%detached, %detach]
  %lost = icmp eq i64 %stamp, 0
  br i1 %lost, label %done, label %add.up
add.up:
  %right = call i1 @weights_match(ptr %handle)
  br i1 %right, label %classify, label %done
classify:
  %difference = xor i64 %stamp, %known
  %unwritten = icmp ult i64 %difference, u0x100000000
  br i1 %unwritten, label %trust, label %detach
detach:  ; A write may still be under way, and would leave no further trace.
  call void @tw_detach(ptr %monitor)
  %detached = call i64 @tw_stamp(ptr %monitor)
  br label %look
trust:
  store i64 %stamp, ptr %trusted.at
  br label %done
done:
  %result = phi i64 [%found, %entry], [0, %look], [0, %add.up], [%stamp, %trust]
  ret i64 %result
}

define internal void @unmap_weights(ptr %handle) nounwind {
entry:
  %monitor.at = getelementptr %Handle, ptr %handle, i64 0, i32 7
  %monitor = load ptr, ptr %monitor.at
  %none = icmp eq ptr %monitor, null
  br i1 %none, label %unmap, label %unmonitor
unmonitor:
  call void @tw_unmonitor(ptr %monitor)
  br label %unmap
unmap:
  %variant = call ptr @variant(ptr %handle)
  %bytes.at = getelementptr %Variant, ptr %variant, i64 0, i32 10
  %bytes = load i64, ptr %bytes.at
  %weights.at = getelementptr i64, ptr %handle, i64 $WEIGHTS_BASE
  call void @unmap(ptr %weights.at, i64 %bytes)
  ret void
}
