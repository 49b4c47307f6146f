; For a model that was compiled for the NPU.

define i64 @${NAME}_cycles(ptr %handle) nounwind {
entry:
  %none = icmp eq ptr %handle, null
  br i1 %none, label %nothing, label %read
nothing:
  ret i64 0
read:
  %cycles.at = getelementptr i64, ptr %handle, i64 $CYCLES
  %cycles = load i64, ptr %cycles.at
  ret i64 %cycles
}
