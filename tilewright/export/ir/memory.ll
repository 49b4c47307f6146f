; Memory that grows.

declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare ptr @mremap(ptr, i64, i64, i32, ...)
declare i32 @munmap(ptr, i64)
declare i32 @madvise(ptr, i64, i32)

; One block holds the arena, the scratch memory, and that of each thread.
define internal i1 @fit_memory(ptr %handle, i64 %arena.needs, i64 %scratch.needs, i64 %thread.needs) nounwind {
entry:
  %scratch.offset = call i64 @room(i64 %arena.needs)
  %scratch.bytes = call i64 @room(i64 %scratch.needs)
  %stride = call i64 @room(i64 %thread.needs)
  %threads.at = getelementptr %Handle, ptr %handle, i64 0, i32 2
  %threads = load i64, ptr %threads.at
  %threads.offset = add i64 %scratch.offset, %scratch.bytes
  %threads.bytes = mul i64 %threads, %stride
  %bytes = add i64 %threads.offset, %threads.bytes
  %block = getelementptr %Handle, ptr %handle, i64 0, i32 3
  %fits = call i1 @grow(ptr %block, i64 %bytes, i32 14)  ; MADV_HUGEPAGE
  br i1 %fits, label %divide, label %done
divide:
  %arena = load ptr, ptr %block
  %scratch = getelementptr i8, ptr %arena, i64 %scratch.offset
  %thread.scratch = getelementptr i8, ptr %arena, i64 %threads.offset
  %scratch.at = getelementptr %Handle, ptr %handle, i64 0, i32 0, i32 $SCRATCH
  %thread.scratch.at = getelementptr %Handle, ptr %handle, i64 0, i32 0, i32 $THREAD_SCRATCH
  %stride.at = getelementptr %Handle, ptr %handle, i64 0, i32 0, i32 $THREAD_STRIDE
  %arena.at = getelementptr %Handle, ptr %handle, i64 0, i32 7, i64 $ARENA
  store ptr %scratch, ptr %scratch.at
  store ptr %thread.scratch, ptr %thread.scratch.at
  store i64 %stride, ptr %stride.at
  store ptr %arena, ptr %arena.at
  br label %done
done:
  ret i1 %fits
}

; Aligned, and at most 2^50 bytes: more than Linux will map, and little enough that the sums above cannot overflow.
define internal i64 @room(i64 %needed) nounwind {
  %some = call i64 @llvm.smax.i64(i64 %needed, i64 0)
  %limited = call i64 @llvm.umin.i64(i64 %some, i64 u0x4000000000000)
  %negated = sub i64 0, %limited
  %rounded = and i64 %negated, -$ALIGNMENT
  %bytes = sub i64 0, %rounded
  ret i64 %bytes
}

; Makes a block hold `needed` bytes, or leaves it as it is and returns false. New bytes are zeros. The old ones stay
; without being copied, since only their pages' addresses change.
define internal i1 @grow(ptr %block, i64 %needed, i32 %advice) nounwind {
entry:
  %held.at = getelementptr %Block, ptr %block, i64 0, i32 1
  %held = load i64, ptr %held.at
  %old = load ptr, ptr %block
  %least = call i64 @llvm.umax.i64(i64 %needed, i64 1)
  %enough = icmp ule i64 %least, %held
  br i1 %enough, label %done, label %choose
choose:
  %is.first = icmp eq ptr %old, null
  br i1 %is.first, label %map, label %extend
map:
  %mapped = call ptr @mmap(ptr null, i64 %least, i32 3, i32 34, i32 -1, i64 0)  ; Read and write; private, anonymous
  br label %check
extend:  ; A quarter to spare keeps sizes that creep upwards from doing this at every call.
  %spare = lshr i64 %least, 2
  %ample = add i64 %least, %spare
  %moved = call ptr (ptr, i64, i64, i32, ...) @mremap(ptr %old, i64 %held, i64 %ample, i32 1)  ; MREMAP_MAYMOVE
  br label %check
check:
  %start = phi ptr [%mapped, %map], [%moved, %extend]
  %bytes = phi i64 [%least, %map], [%ample, %extend]
  %refused = icmp eq ptr %start, inttoptr (i64 -1 to ptr)
  br i1 %refused, label %failed, label %keep
keep:
  call i32 @madvise(ptr %start, i64 %bytes, i32 %advice)
  store ptr %start, ptr %block
  store i64 %bytes, ptr %held.at
  br label %done
done:
  ret i1 true
failed:
  ret i1 false
}

define internal void @release(ptr %block) nounwind {
  %held.at = getelementptr %Block, ptr %block, i64 0, i32 1
  %held = load i64, ptr %held.at
  call void @unmap(ptr %block, i64 %held)
  store %Block zeroinitializer, ptr %block
  ret void
}

define internal void @unmap(ptr %start.at, i64 %bytes) nounwind {
entry:
  %start = load ptr, ptr %start.at
  %none = icmp eq ptr %start, null
  br i1 %none, label %done, label %unmap
unmap:
  call i32 @munmap(ptr %start, i64 %bytes)
  br label %done
done:
  ret void
}
