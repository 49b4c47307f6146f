; A model with open dimensions or state: its records, and the course of a call.
;
; This file, sizes.ll, shapes.ll, plan.ll and state.ll interpret the tables of sizing.py, as runtime/vm/sized.py and
; runtime/state.py do. Ports are numbered as the program has them: inputs, state, outputs, and the state's next values.
; A function that returns an i32 returns a status.

%Dimension = type {
  ptr, i64, i64,  ; The header's tw_dimension: name, least and most.
  ptr,  ; 3: the name of the first input that has it
  i64, i64, i1  ; If it is a number in an input: 4: that input, or else -1, 5: the element, 6: whether it is signed
}
%Formula = type { i64, i64, i64 }  ; operation, left, right
%Requirement = type { i64, ptr, ptr }  ; formula, text, the dimensions that it is about and then -1
%Step = type { i64, i64, ptr }  ; when, the step that it undoes or -1, the formula that is added to each argument
%Slot = type { i64, i1 }  ; where its initial value lies in the weights or -1, whether it is updated in place
%Sizing = type {
  ptr, i64, ptr, i64,  ; 0: formulas, 1: their number, 2: requirements, 3: their number
  ptr, ptr,  ; 4: steps, 5: slots
  ptr,  ; 6: for each port its axes. An input's are dimensions, or -1 where it is fixed; an output's are formulas.
  i64, i64, i64  ; The formulas for the bytes of 7: the arena, 8: scratch memory, 9: each thread's
}
%Sizes = type [$ALL_DIMENSIONS x i64]  ; One that is not known is -1.
%Sized = type {
  %Handle, %Sizing,
  %Sizes, %Sizes, %Sizes,  ; 2: as the caller has set them, 3: of this call, 4: of the plan
  [$FORMULAS x i64],  ; 5: their values
  [$PLAN_WORDS x i64], [$STEPS x i64], i64,  ; 6: the plan, 7: which steps it has, 8: their number, or -1 for no plan
  [$PORTS x %Port], [$PORTS x [$RANK x i64]],  ; 9: the ports as they are now, 10: their shapes
  [$SLOTS x [2 x %Block]], i1,  ; 11: each state and its next value, 12: whether a call has succeeded since the reset
  [$MESSAGE_BYTES x i8]  ; 13
}

declare ptr @memcpy(ptr, ptr, i64)
declare i32 @memcmp(ptr, ptr, i64)
declare i64 @strlen(ptr)
declare i32 @vsnprintf(ptr, i64, ptr, ptr)
declare void @llvm.va_start.p0(ptr)
declare void @llvm.va_end.p0(ptr)

@handle.bytes = private constant i64 ptrtoint (ptr getelementptr (%Sized, ptr null, i64 1) to i64)

define i32 @${NAME}_prepare(ptr %handle, ptr %inputs) nounwind {
  %status = call i32 @exclusively(ptr %handle, ptr @prepare, ptr %inputs, ptr null)
  ret i32 %status
}

define ptr @${NAME}_error(ptr %handle) nounwind {
entry:
  %none = icmp eq ptr %handle, null
  br i1 %none, label %nothing, label %found
nothing:
  %misused = call ptr @${NAME}_message(i32 $TW_BAD_ARGUMENT)
  ret ptr %misused
found:
  %why.at = getelementptr %Handle, ptr %handle, i64 0, i32 6
  %status.at = getelementptr %Handle, ptr %handle, i64 0, i32 10
  %why = load ptr, ptr %why.at
  %status = load i32, ptr %status.at
  %general = call ptr @${NAME}_message(i32 %status)
  %unsaid = icmp eq ptr %why, null
  %result = select i1 %unsaid, ptr %general, ptr %why
  ret ptr %result
}

; Memory is mapped only once the sizes are known.
define internal i1 @set_up(ptr %handle, ptr %variant) nounwind {
  %shared.at = getelementptr %Variant, ptr %variant, i64 0, i32 15
  %shared = load ptr, ptr %shared.at
  %sizing = load %Sizing, ptr %shared
  %sizing.at = getelementptr %Sized, ptr %handle, i64 0, i32 1
  store %Sizing %sizing, ptr %sizing.at
  %given = getelementptr %Sized, ptr %handle, i64 0, i32 2
  call void @forget(ptr %given)
  call void @drop_plan(ptr %handle)
  call i32 @each(ptr %handle, i64 0, i64 $PORTS, ptr @copy_port, ptr null)
  ; Kernels write the sizes that they measure into the table of bases, so that table is itself a base.
  %bases = getelementptr %Handle, ptr %handle, i64 0, i32 7
  %first.port = getelementptr ptr, ptr %bases, i64 $FIRST_PORT
  %table.at = getelementptr ptr, ptr %first.port, i64 $PORTS
  store ptr %bases, ptr %table.at
  ret i1 true
}

define internal void @tear_down(ptr %handle) nounwind {
  call i32 @reset(ptr %handle, ptr null, ptr null)
  ret void
}

define internal i32 @prepare(ptr %handle, ptr %inputs, ptr %unused) nounwind {
entry:
  %settled = call i32 @settle(ptr %handle, ptr %inputs)
  switch i32 %settled, label %done [i32 0, label %outputs]
outputs:
  %shaped = call i32 @each(ptr %handle, i64 $FIRST_OUTPUT, i64 $FIRST_NEXT_STATE, ptr @shape_output, ptr null)
  br label %done
done:
  %status = phi i32 [%settled, %entry], [%shaped, %outputs]
  ret i32 %status
}

define internal i32 @run(ptr %handle, ptr %inputs, ptr %outputs) nounwind {
entry:
  %settled = call i32 @settle(ptr %handle, ptr %inputs)
  switch i32 %settled, label %done [i32 0, label %compare]
compare:
  %known = call i32 @each(ptr %handle, i64 $FIRST_OUTPUT, i64 $FIRST_NEXT_STATE, ptr @check_prepared, ptr null)
  switch i32 %known, label %done [i32 0, label %state]
state:
  %placed = call i32 @each(ptr %handle, i64 0, i64 $SLOTS, ptr @bind_slot, ptr null)
  switch i32 %placed, label %done [i32 0, label %bind]
bind:
  %ports = call ptr @port(ptr %handle, i64 0)
  %bound = call i1 @bind(ptr %handle, ptr %ports, ptr %inputs, ptr %outputs)
  br i1 %bound, label %run, label %done
run:
  %failed = call i64 @run_plan(ptr %handle)
  %right = icmp slt i64 %failed, 0
  br i1 %right, label %advance, label %undo
advance:
  call void @advance(ptr %handle)
  br label %done
undo:
  %step.at = getelementptr %Sized, ptr %handle, i64 0, i32 7, i64 %failed
  %step = load i64, ptr %step.at
  call void @fill_plan(ptr %handle, i64 %step)
  call i64 @run_plan(ptr %handle)
  call void @drop_plan(ptr %handle)
  %blamed = call i32 @blame(ptr %handle, i64 %step)
  br label %done
done:
  %status = phi i32 [%settled, %entry], [%known, %compare], [%placed, %state], [$TW_BAD_ARGUMENT, %bind],
    [0, %advance], [%blamed, %undo]
  ret i32 %status
}

; Finds the sizes of a call, from the caller, the state and the numbers in inputs, and has a plan for them.
define internal i32 @settle(ptr %handle, ptr %inputs) nounwind {
entry:
  %given = getelementptr %Sized, ptr %handle, i64 0, i32 2
  %sizes = getelementptr %Sized, ptr %handle, i64 0, i32 3
  call ptr @memcpy(ptr %sizes, ptr %given, i64 $SIZES_BYTES)
  %set = call i32 @each(ptr %handle, i64 0, i64 $DIMENSIONS, ptr @check_set, ptr %sizes)
  switch i32 %set, label %done [i32 0, label %state]
state:
  %agreed = call i32 @sizes_of_state(ptr %handle, ptr %sizes)
  switch i32 %agreed, label %done [i32 0, label %numbers]
numbers:
  %read = call i32 @each(ptr %handle, i64 $DIMENSIONS, i64 $ALL_DIMENSIONS, ptr @read_element, ptr %inputs)
  switch i32 %read, label %done [i32 0, label %plan]
plan:
  %planned = call i32 @plan(ptr %handle)
  br label %done
done:
  %status = phi i32 [%set, %entry], [%agreed, %state], [%read, %numbers], [%planned, %plan]
  ret i32 %status
}

; Calls action(handle, n, argument) for each n from `first` up to `end`, or until one fails.
define internal i32 @each(ptr %handle, i64 %first, i64 %end, ptr %action, ptr %argument) nounwind {
entry:
  br label %next
next:
  %n = phi i64 [%first, %entry], [%n.next, %act]
  %more = icmp slt i64 %n, %end
  br i1 %more, label %act, label %done
act:
  %result = call i32 %action(ptr %handle, i64 %n, ptr %argument)
  %n.next = add i64 %n, 1
  switch i32 %result, label %done [i32 0, label %next]
done:
  %status = phi i32 [0, %next], [%result, %act]
  ret i32 %status
}

; Adds to the message of this call, as printf would. A format is always one of ours, and a user's text an argument.
define internal void @say(ptr %handle, ptr %format, ...) nounwind {
  %list = alloca [4 x i64]  ; A va_list, which both architectures pass by its address.
  %message = getelementptr %Sized, ptr %handle, i64 0, i32 13
  %why.at = getelementptr %Handle, ptr %handle, i64 0, i32 6
  %why = load ptr, ptr %why.at
  store ptr %message, ptr %why.at
  %goes.on = icmp eq ptr %why, %message
  %length = call i64 @strlen(ptr %message)
  %used = select i1 %goes.on, i64 %length, i64 0
  %end = getelementptr i8, ptr %message, i64 %used
  %room = sub i64 $MESSAGE_BYTES, %used
  call void @llvm.va_start.p0(ptr %list)
  call i32 @vsnprintf(ptr %end, i64 %room, ptr %format, ptr %list)
  call void @llvm.va_end.p0(ptr %list)
  ret void
}

; Says the text, the link, and the size in this call of each dimension in the list, which ends with -1.
define internal i32 @refuse_sizes(ptr %handle, ptr %text, ptr %link, ptr %list) nounwind {
entry:
  call void (ptr, ptr, ...) @say(ptr %handle, ptr @say.text, ptr %text)
  br label %next
next:
  %item = phi ptr [%list, %entry], [%item.next, %name]
  %before = phi ptr [%link, %entry], [@say.and, %name]
  %n = load i64, ptr %item
  %more = icmp sge i64 %n, 0
  br i1 %more, label %name, label %done
name:
  %name.at = getelementptr %Dimension, ptr @dimensions, i64 %n
  %size.at = getelementptr %Sized, ptr %handle, i64 0, i32 3, i64 %n
  %dimension = load ptr, ptr %name.at
  %size = load i64, ptr %size.at
  call void (ptr, ptr, ...) @say(ptr %handle, ptr @say.size, ptr %before, ptr %dimension, i64 %size)
  %item.next = getelementptr i64, ptr %item, i64 1
  br label %next
done:
  ret i32 $TW_BAD_SIZE
}
