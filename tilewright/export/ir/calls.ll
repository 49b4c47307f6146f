; One call: its turn on the context, the caller's pointers, and the routines.

declare i32 @sprintf(ptr, ptr, ...)
declare ptr @strcpy(ptr, ptr)

; Calls `action` with the other arguments, unless another thread is using the context, and notes the status.
define internal i32 @exclusively(ptr %handle, ptr %action, ptr %first, ptr %second) nounwind {
entry:
  %no.handle = icmp eq ptr %handle, null
  br i1 %no.handle, label %misused, label %claim
misused:
  ret i32 $TW_BAD_ARGUMENT
claim:
  %busy = getelementptr %Handle, ptr %handle, i64 0, i32 4
  %was.busy = atomicrmw xchg ptr %busy, i32 1 acquire
  %taken = icmp ne i32 %was.busy, 0
  br i1 %taken, label %refuse, label %act
refuse:
  ret i32 $TW_BUSY
act:
  %why.at = getelementptr %Handle, ptr %handle, i64 0, i32 5
  %status.at = getelementptr %Handle, ptr %handle, i64 0, i32 6
  store ptr null, ptr %why.at
  %status = call i32 %action(ptr %handle, ptr %first, ptr %second)
  store i32 %status, ptr %status.at
  store atomic i32 0, ptr %busy release, align 4
  ret i32 %status
}

define internal i32 @run(ptr %handle, ptr %inputs, ptr %outputs) nounwind {
entry:
  br i1 $IS_SIZED, label %size, label %bind
size:
  %sized = call i32 @size(ptr %handle, ptr %inputs, i64 $DO_CONFIRM)
  switch i32 %sized, label %done [i32 0, label %bind]
bind:
  %ports = call ptr @current_ports(ptr %handle)
  %bound = call i1 @bind(ptr %handle, ptr %ports, ptr %inputs, ptr %outputs)
  br i1 %bound, label %run, label %done
run:
  call void @start_threads(ptr %handle)
  %ran = call i32 @perform(ptr %handle, i64 $DO_RUN, ptr null)
  %succeeded = icmp eq i32 %ran, 0
  %ending = select i1 %succeeded, i64 $DO_COMMIT, i64 $DO_UNDO
  call i32 @perform(ptr %handle, i64 %ending, ptr null)
  br i1 %succeeded, label %report, label %done
report:
  %reported = call i32 @perform(ptr %handle, i64 $DO_REPORT, ptr null)
  br label %done
done:
  %status = phi i32 [%sized, %size], [$TW_BAD_ARGUMENT, %bind], [%ran, %run], [%reported, %report]
  ret i32 %status
}

; Works out the sizes of a call, and then publishes or confirms the shapes of its outputs.
define internal i32 @size(ptr %handle, ptr %inputs, i64 %last) nounwind {
entry:
  %entered = call i32 @perform(ptr %handle, i64 $DO_ENTER, ptr %inputs)
  switch i32 %entered, label %done [i32 0, label %size]
size:
  %sized = call i32 @perform(ptr %handle, i64 $DO_SIZE, ptr null)
  switch i32 %sized, label %done [i32 0, label %outputs]
outputs:
  %shaped = call i32 @perform(ptr %handle, i64 %last, ptr null)
  br label %done
done:
  %status = phi i32 [%entered, %entry], [%sized, %size], [%shaped, %outputs]
  ret i32 %status
}

; Runs a routine, and returns a status. If that is a failure, it notes why.
define internal i32 @perform(ptr %handle, i64 %routine, ptr %argument) nounwind {
entry:
  %variant = call ptr @variant(ptr %handle)
  %v = load %Variant, ptr %variant
  %interpret = extractvalue %Variant %v, 2
  %words = extractvalue %Variant %v, 6
  %starts = extractvalue %Variant %v, 7
  %start.at = getelementptr i64, ptr %starts, i64 %routine
  %start = load i64, ptr %start.at
  %first = getelementptr i64, ptr %words, i64 %start
  %argument.at = getelementptr i64, ptr %handle, i64 $ARGUMENT
  store ptr %argument, ptr %argument.at
  br label %go
go:
  %code = phi ptr [%first, %entry], [%rest, %ask]
  %result = call i64 %interpret(ptr %handle, ptr %code)
  %why.at = getelementptr %Handle, ptr %handle, i64 0, i32 5
  switch i64 %result, label %fault [i64 0, label %done  i64 $STEP_FAILED, label %blame  i64 $FOR_DEVICE, label %ask]
ask:
  %rest = call ptr @serve(ptr %handle)
  %broken = icmp eq ptr %rest, null
  br i1 %broken, label %give.up, label %go
give.up:
  ret i32 $TW_DEVICE_FAILED
blame:
  %texts = extractvalue %Variant %v, 8
  %step.at = getelementptr i64, ptr %handle, i64 $STEP
  %step = load i64, ptr %step.at
  %text.at = getelementptr ptr, ptr %texts, i64 %step
  %text = load ptr, ptr %text.at
  store ptr %text, ptr %why.at
  ret i32 $TW_INDEX_OUT_OF_RANGE
fault:
  %faults = extractvalue %Variant %v, 13
  %position = sub i64 %result, 1
  %fault.at = getelementptr %Fault, ptr %faults, i64 %position
  %found = load %Fault, ptr %fault.at
  %wide.status = extractvalue %Fault %found, 0
  %pieces = extractvalue %Fault %found, 1
  %message = call ptr @spell(ptr %handle, ptr %pieces)
  store ptr %message, ptr %why.at
  %status = trunc i64 %wide.status to i32
  ret i32 %status
done:
  ret i32 0
}

; The handle has room for the longest message. The format is ours, and a user's text only ever an argument.
define internal ptr @spell(ptr %handle, ptr %pieces) nounwind {
entry:
  %message = getelementptr %Handle, ptr %handle, i64 0, i32 2
  %none = icmp eq ptr %pieces, null
  br i1 %none, label %nothing, label %next
nothing:
  ret ptr null
next:
  %piece.at = phi ptr [%pieces, %entry], [%piece.next, %number]
  %end = phi ptr [%message, %entry], [%end.next, %number]
  %piece = load %Piece, ptr %piece.at
  %text = extractvalue %Piece %piece, 0
  %register = extractvalue %Piece %piece, 1
  %is.last = icmp slt i64 %register, 0
  br i1 %is.last, label %last, label %number
number:
  %value.at = getelementptr i64, ptr %handle, i64 %register
  %value = load i64, ptr %value.at
  %length = call i32 (ptr, ptr, ...) @sprintf(ptr %end, ptr @piece.format, ptr %text, i64 %value)
  %end.next = getelementptr i8, ptr %end, i32 %length
  %piece.next = getelementptr %Piece, ptr %piece.at, i64 1
  br label %next
last:
  call ptr @strcpy(ptr %end, ptr %text)
  ret ptr %message
}

; `ports` has the sizes. Between the caller's inputs and outputs lie the inputs that are state.
define internal i1 @bind(ptr %handle, ptr %ports, ptr %inputs, ptr %outputs) nounwind {
  %bases = getelementptr i64, ptr %handle, i64 $PORT_BASES
  %has.inputs = call i1 @bind_some(ptr %bases, ptr %ports, ptr %inputs, i64 0, i64 $INPUTS)
  %has.outputs = call i1 @bind_some(ptr %bases, ptr %ports, ptr %outputs, i64 $FIRST_OUTPUT, i64 $FIRST_NEXT_STATE)
  %bound = and i1 %has.inputs, %has.outputs
  ret i1 %bound
}

; Copies the caller's pointers for the ports from `first` up to `end`. False if one cannot be used.
define internal i1 @bind_some(ptr %bases, ptr %ports, ptr %given, i64 %first, i64 %end) nounwind {
entry:
  %no.list = icmp eq ptr %given, null
  br label %next
next:
  %n = phi i64 [%first, %entry], [%n.next, %keep], [%n.next, %earlier]
  %more = icmp ult i64 %n, %end
  br i1 %more, label %list, label %good
list:
  br i1 %no.list, label %bad, label %keep
keep:
  %position = sub i64 %n, %first
  %given.at = getelementptr ptr, ptr %given, i64 %position
  %start = load i64, ptr %given.at
  %base.at = getelementptr ptr, ptr %bases, i64 %n
  store i64 %start, ptr %base.at
  %bytes.at = getelementptr %Port, ptr %ports, i64 %n, i32 4
  %bytes = load i64, ptr %bytes.at
  %stop = add i64 %start, %bytes
  %n.next = add i64 %n, 1
  %empty = icmp eq i64 %bytes, 0
  br i1 %empty, label %next, label %check
check:
  %element.at = getelementptr %Port, ptr %ports, i64 %n, i32 5
  %element = load i64, ptr %element.at
  %rest = urem i64 %start, %element
  %misaligned = icmp ne i64 %rest, 0
  %null = icmp eq i64 %start, 0
  %unusable = or i1 %misaligned, %null
  %is.output = icmp uge i64 %n, $FIRST_OUTPUT
  %rivals = select i1 %is.output, i64 %n, i64 0  ; Inputs may overlap each other.
  br i1 %unusable, label %bad, label %earlier
earlier:
  %m = phi i64 [0, %check], [%m.next, %compare]
  %another = icmp ult i64 %m, %rivals
  br i1 %another, label %compare, label %next
compare:
  %other.at = getelementptr ptr, ptr %bases, i64 %m
  %other = load i64, ptr %other.at
  %other.bytes.at = getelementptr %Port, ptr %ports, i64 %m, i32 4
  %other.bytes = load i64, ptr %other.bytes.at
  %other.stop = add i64 %other, %other.bytes
  %from = call i64 @llvm.umax.i64(i64 %start, i64 %other)
  %to = call i64 @llvm.umin.i64(i64 %stop, i64 %other.stop)
  %overlap = icmp ult i64 %from, %to
  %m.next = add i64 %m, 1
  br i1 %overlap, label %bad, label %earlier
good:
  ret i1 true
bad:
  ret i1 false
}
