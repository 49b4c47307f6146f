; Accesses to $N bytes of shared memory.
;
; Each byte bears the marks of the threads that wrote and read it since the last barrier. A race is so found in
; whatever order the threads run.

define void @tw_read_shared_$N(ptr %thread, ptr %pointer, i64 %alignment) nounwind {
  %mark = call i16 @own_mark(ptr %thread)
  call void @read(ptr %thread, ptr %pointer, i64 %alignment, i16 %mark)
  ret void
}

; For a read on behalf of a whole warp.
define void @tw_read_shared_together_$N(ptr %thread, ptr %pointer) nounwind {
  call void @read(ptr %thread, ptr %pointer, i64 $N, i16 -1)
  ret void
}

; Stores the thread's cell. Writing what another thread has just written there is harmless, and allowed.
define void @tw_write_shared_$N(ptr %thread, ptr %pointer, i64 %alignment) nounwind {
  %block = load ptr, ptr %thread->block
  %offset = call i64 @checked_offset(ptr %thread, ptr %pointer, i64 %alignment)
  %mark = call i16 @own_mark(ptr %thread)
  %writers = load ptr, ptr %block->writers
  %writer = getelementptr i16, ptr %writers, i64 %offset
  %wrote = load <$N x i16>, ptr %writer, align 2
  %readers = load ptr, ptr %block->readers
  %reader = getelementptr i16, ptr %readers, i64 %offset
  %read = load <$N x i16>, ptr %reader, align 2
  %old = load <$N x i8>, ptr %pointer, align 1
  %new = load <$N x i8>, ptr %thread->cell, align 1
  %same = icmp eq <$N x i8> %old, %new
  %written = icmp ne <$N x i16> %wrote, zeroinitializer
  %repeated = and <$N x i1> %same, %written
  %overwritten = select <$N x i1> %repeated, <$N x i16> zeroinitializer, <$N x i16> %wrote
  call void @exclude_others(ptr %thread, <$N x i16> %overwritten, i16 %mark, i64 $WRITE_AFTER_WRITE, i64 %offset)
  %disturbed = select <$N x i1> %repeated, <$N x i16> zeroinitializer, <$N x i16> %read
  call void @exclude_others(ptr %thread, <$N x i16> %disturbed, i16 %mark, i64 $WRITE_AFTER_READ, i64 %offset)
  %marks = call <$N x i16> @spread(i16 %mark)
  store <$N x i16> %marks, ptr %writer, align 2
  store <$N x i8> %new, ptr %pointer, align 1
  ret void
}

; cp.async. Its write may happen at any time until the wait, so it is checked for races both now and then.
define void @tw_copy_$N(ptr %thread, ptr %target, ptr %source, i32 %wanted, i64 %first, i64 %last) nounwind {
entry:
  %bytes = zext i32 %wanted to i64
  %excess = icmp ugt i64 %bytes, $N
  stop if %excess: $COPY_SOURCE, %bytes, $N
  store <$N x i8> zeroinitializer, ptr %thread->cell, align 1
  %empty = icmp eq i64 %bytes, 0
  br i1 %empty, label %issue, label %fetch
fetch:
  call void @tw_check_global(ptr %thread, ptr %source, i64 %bytes, i64 $N, i64 %first, i64 %last)
  call void @llvm.memcpy.p0.p0.i64(ptr %thread->cell, ptr %source, i64 %bytes, i1 false)
  br label %issue
issue:
  call void @tw_write_shared_$N(ptr %thread, ptr %target, i64 $N)
  call void @llvm.memset.p0.i64(ptr %target, i8 $POISON, i64 $N, i1 false)
  %block = load ptr, ptr %thread->block
  %offset = call i64 @checked_offset(ptr %thread, ptr %target, i64 $N)
  %writers = load ptr, ptr %block->writers
  %writer = getelementptr i16, ptr %writers, i64 %offset
  store <$N x i16> zeroinitializer, ptr %writer, align 2  ; The poison must not clash with another copy of the same data.
  call void @tw_defer(ptr %thread, i64 $COPIES, ptr @tw_write_shared_$N, ptr %target)
  ret void
}

define internal void @read(ptr %thread, ptr %pointer, i64 %alignment, i16 %mark) alwaysinline {
  %block = load ptr, ptr %thread->block
  %offset = call i64 @checked_offset(ptr %thread, ptr %pointer, i64 %alignment)
  %writers = load ptr, ptr %block->writers
  %writer = getelementptr i16, ptr %writers, i64 %offset
  %wrote = load <$N x i16>, ptr %writer, align 2
  call void @exclude_others(ptr %thread, <$N x i16> %wrote, i16 %mark, i64 $READ_AFTER_WRITE, i64 %offset)
  %readers = load ptr, ptr %block->readers
  %reader = getelementptr i16, ptr %readers, i64 %offset
  %read = load <$N x i16>, ptr %reader, align 2
  %marks = call <$N x i16> @spread(i16 %mark)
  %several = call <$N x i1> @by_others(<$N x i16> %read, i16 %mark)
  %new = select <$N x i1> %several, <$N x i16> splat (i16 -1), <$N x i16> %marks
  store <$N x i16> %new, ptr %reader, align 2
  ret void
}

define internal i64 @checked_offset(ptr %thread, ptr %pointer, i64 %alignment) alwaysinline {
  %block = load ptr, ptr %thread->block
  %base = load i64, ptr %block->shared
  %size = load i64, ptr %block->shared_bytes
  %address = ptrtoint ptr %pointer to i64
  %offset = sub i64 %address, %base
  %end = call i64 @llvm.uadd.sat.i64(i64 %offset, i64 $N)
  %outside = icmp ugt i64 %end, %size
  stop if %outside: $SHARED_RANGE, %offset, $N
  %mask = sub i64 %alignment, 1
  %low = and i64 %offset, %mask
  %misaligned = icmp ne i64 %low, 0
  stop if %misaligned: $SHARED_ALIGNMENT, %offset, %alignment
  ret i64 %offset
}

define internal void @exclude_others(ptr %thread, <$N x i16> %marks, i16 %own, i64 %outcome, i64 %offset) alwaysinline {
  %others = call <$N x i1> @by_others(<$N x i16> %marks, i16 %own)
  %race = call i1 @llvm.vector.reduce.or.v${N}i1(<$N x i1> %others)
  br i1 %race, label %report, label %done
report:
  %foreign = select <$N x i1> %others, <$N x i16> %marks, <$N x i16> zeroinitializer
  %mark = call i16 @llvm.vector.reduce.umax.v${N}i16(<$N x i16> %foreign)
  %other = sext i16 %mark to i64
  call void @tw_stop(ptr %thread, i64 %outcome, i64 %offset, i64 $N, i64 %other)
  unreachable
done:
  ret void
}

define internal <$N x i1> @by_others(<$N x i16> %marks, i16 %own) alwaysinline {
  %owns = call <$N x i16> @spread(i16 %own)
  %touched = icmp ne <$N x i16> %marks, zeroinitializer
  %foreign = icmp ne <$N x i16> %marks, %owns
  %both = and <$N x i1> %touched, %foreign
  ret <$N x i1> %both
}

define internal i16 @own_mark(ptr %thread) alwaysinline {
  %number = load i64, ptr %thread->number
  %short = trunc i64 %number to i16
  %mark = add i16 %short, 1
  ret i16 %mark
}

define internal <$N x i16> @spread(i16 %mark) alwaysinline {
  %one = insertelement <$N x i16> poison, i16 %mark, i32 0
  %all = shufflevector <$N x i16> %one, <$N x i16> poison, <$N x i32> zeroinitializer
  ret <$N x i16> %all
}
