; A model of fixed shapes and without state runs its variant's table as it stands.

@handle.bytes = private constant i64 ptrtoint (ptr getelementptr (%Handle, ptr null, i64 1) to i64)

define internal i1 @set_up(ptr %handle, ptr %variant) nounwind {
  %v = load %Variant, ptr %variant
  %arena = extractvalue %Variant %v, 12
  %scratch = extractvalue %Variant %v, 13
  %thread.scratch = extractvalue %Variant %v, 14
  %has.memory = call i1 @fit_memory(ptr %handle, i64 %arena, i64 %scratch, i64 %thread.scratch)
  ret i1 %has.memory
}

define internal void @tear_down(ptr %handle) nounwind {
  ret void
}

define internal i32 @run(ptr %handle, ptr %inputs, ptr %outputs) nounwind {
entry:
  %bound = call i1 @bind(ptr %handle, ptr @ports, ptr %inputs, ptr %outputs)
  br i1 %bound, label %run, label %misused
misused:
  ret i32 $TW_BAD_ARGUMENT
run:
  %variant = call ptr @variant(ptr %handle)
  %v = load %Variant, ptr %variant
  %table = extractvalue %Variant %v, 6
  %steps = extractvalue %Variant %v, 7
  %failed = call i64 @run_steps(ptr %handle, ptr %table, i64 %steps)
  %right = icmp slt i64 %failed, 0
  br i1 %right, label %done, label %blame
blame:
  %status = call i32 @blame(ptr %handle, i64 %failed)
  ret i32 %status
done:
  ret i32 0
}
