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

; cp.async.wait_all: this thread's copies land.
define void @tw_land_copies(ptr %thread) nounwind {
entry:
  %first = load ptr, ptr %thread->first_copy
  %end = load ptr, ptr %thread->next_copy
  store ptr %first, ptr %thread->next_copy
  br label %test
test:
  %copy = phi ptr [%first, %entry], [%following, %next]
  %more = icmp ne ptr %copy, %end
  br i1 %more, label %next, label %done
next:
  call void @llvm.memcpy.p0.p0.i64(ptr %thread->cell, ptr %copy->data, i64 16, i1 false)
  %target = load ptr, ptr %copy->target
  %land = load ptr, ptr %copy->land
  call void %land(ptr %thread, ptr %target, i64 1)
  %following = getelementptr $COPY, ptr %copy, i64 1
  br label %test
done:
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
