; One call: its turn on the context, the caller's pointers, and the steps.

; Calls `action` with the other arguments, unless another thread is using the context, and notes the status.
define internal i32 @exclusively(ptr %handle, ptr %action, ptr %first, ptr %second) nounwind {
entry:
  %no.handle = icmp eq ptr %handle, null
  br i1 %no.handle, label %misused, label %claim
misused:
  ret i32 $TW_BAD_ARGUMENT
claim:
  %busy = getelementptr %Handle, ptr %handle, i64 0, i32 5
  %was.busy = atomicrmw xchg ptr %busy, i32 1 acquire
  %taken = icmp ne i32 %was.busy, 0
  br i1 %taken, label %refuse, label %act
refuse:
  ret i32 $TW_BUSY
act:
  %why.at = getelementptr %Handle, ptr %handle, i64 0, i32 6
  %status.at = getelementptr %Handle, ptr %handle, i64 0, i32 10
  store ptr null, ptr %why.at
  %status = call i32 %action(ptr %handle, ptr %first, ptr %second)
  store i32 %status, ptr %status.at
  store atomic i32 0, ptr %busy release, align 4
  ret i32 %status
}

; Returns the position in the table of the step that failed, or -1.
define internal i64 @run_steps(ptr %handle, ptr %table, i64 %count) nounwind {
  call void @start_threads(ptr %handle)
  %variant = call ptr @variant(ptr %handle)
  %tw_run.at = getelementptr %Variant, ptr %variant, i64 0, i32 2
  %tw_run = load ptr, ptr %tw_run.at
  %bases = getelementptr %Handle, ptr %handle, i64 0, i32 7
  %arguments = getelementptr %Handle, ptr %handle, i64 0, i32 8
  %step = call i64 %tw_run(ptr %handle, ptr %table, i64 %count, ptr %bases, ptr %arguments, i64 0, ptr null)
  %position = sub i64 %step, 1
  ret i64 %position
}

define internal i32 @blame(ptr %handle, i64 %step) nounwind {
  %variant = call ptr @variant(ptr %handle)
  %texts.at = getelementptr %Variant, ptr %variant, i64 0, i32 8
  %texts = load ptr, ptr %texts.at
  %text.at = getelementptr ptr, ptr %texts, i64 %step
  %text = load ptr, ptr %text.at
  %why.at = getelementptr %Handle, ptr %handle, i64 0, i32 6
  store ptr %text, ptr %why.at
  ret i32 $TW_INDEX_OUT_OF_RANGE
}

; `ports` has the sizes. Between the caller's inputs and outputs lie the inputs that are state.
define internal i1 @bind(ptr %handle, ptr %ports, ptr %inputs, ptr %outputs) nounwind {
  %bases = getelementptr %Handle, ptr %handle, i64 0, i32 7, i64 $FIRST_PORT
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
