; A batch of matrix products through BLAS. The integers are those of `MatrixProduct`.

declare void @tw_blas_sgemm(i32, i32, i32, i32, i32, i32, float, ptr, i32, ptr, i32, float, ptr, i32)

define void @tw_gemm(ptr %result, ptr %left, ptr %right, i64 %batch, i64 %rows, i64 %columns, i64 %steps,
    i64 %result.line, i64 %result.matrix, i64 %left.is.transposed, i64 %left.line, i64 %left.matrix,
    i64 %right.is.transposed, i64 %right.line, i64 %right.matrix) nounwind {
entry:
  %m = trunc i64 %rows to i32
  %n = trunc i64 %columns to i32
  %k = trunc i64 %steps to i32
  %lda = trunc i64 %left.line to i32
  %ldb = trunc i64 %right.line to i32
  %ldc = trunc i64 %result.line to i32
  %left.flag = trunc i64 %left.is.transposed to i32
  %right.flag = trunc i64 %right.is.transposed to i32
  %transa = add i32 %left.flag, 111  ; CblasNoTrans, and CblasTrans is the next.
  %transb = add i32 %right.flag, 111
  br label %test
test:
  %done = phi i64 [0, %entry], [%next, %multiply]
  %more = icmp slt i64 %done, %batch
  br i1 %more, label %multiply, label %end
multiply:
  %a.offset = mul i64 %done, %left.matrix
  %b.offset = mul i64 %done, %right.matrix
  %c.offset = mul i64 %done, %result.matrix
  %a = getelementptr float, ptr %left, i64 %a.offset
  %b = getelementptr float, ptr %right, i64 %b.offset
  %c = getelementptr float, ptr %result, i64 %c.offset
  call void @tw_blas_sgemm(i32 101, i32 %transa, i32 %transb, i32 %m, i32 %n, i32 %k,  ; CblasRowMajor
    float 1.0, ptr %a, i32 %lda, ptr %b, i32 %ldb, float 0.0, ptr %c, i32 %ldc)
  %next = add i64 %done, 1
  br label %test
end:
  ret void
}
