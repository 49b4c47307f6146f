; wgmma, on 16-bit floats. A thread works out its own sums at once, but the tiles count as read until the wait.

declare void @tw_read_shared_together_16(ptr, ptr)

; `left` is a descriptor, or 0 if the factor is in the four words of `registers`. `transposed` has a bit for each factor.
define void @tw_wgmma(ptr %thread, i64 %line, ptr %sums, i64 %columns, i1 %bfloat, i64 %left, i64 %right, i64 %transposed, <4 x i32> %registers) nounwind {
entry:
  %block = load ptr, ptr %thread->block
  %count = load i64, ptr %block->thread_count
  %number = load i64, ptr %thread->number
  %last = or i64 %number, 127
  %partial = icmp uge i64 %last, %count
  stop if %partial: $PARTIAL_WARP, %line
  %lane = and i64 %number, 31
  %group = lshr i64 %lane, 2
  %member = and i64 %lane, 3
  %within = and i64 %number, 96
  %first = lshr i64 %within, 1
  %top = add i64 %first, %group
  %left.turned = trunc i64 %transposed to i1
  %right.turned = icmp uge i64 %transposed, 2

  ; The warp's exchange area gets the 16 rows of its left factor, of 32 bytes each.
  %previous = load i64, ptr %thread->exchange
  %current = xor i64 %previous, $EXCHANGE_BYTES
  store i64 %current, ptr %thread->exchange
  %area = inttoptr i64 %current to ptr
  %row = getelementptr [32 x i8], ptr %area, i64 %group
  %own = getelementptr i32, ptr %row, i64 %member
  %places = getelementptr i8, ptr %own, <4 x i64> <i64 0, i64 256, i64 16, i64 272>
  call void @llvm.masked.scatter.v4i32.v4p0(<4 x i32> %registers, <4 x ptr> %places, i32 4, <4 x i1> splat (i1 true))
  call void @tw_wait(ptr %thread, i64 $IN_WARP, i64 %line)
  call void @begin_reading(ptr %thread, i64 %right, i64 %columns, i1 %right.turned)
  %described = icmp ne i64 %left, 0
  br i1 %described, label %shared, label %exchanged
shared:
  call void @begin_reading(ptr %thread, i64 %left, i64 64, i1 %left.turned)
  %bottom = add i64 %top, 8
  %upper.shared = call <16 x i16> @steps_of(ptr %thread, i64 %left, i64 %top, i1 %left.turned)
  %lower.shared = call <16 x i16> @steps_of(ptr %thread, i64 %left, i64 %bottom, i1 %left.turned)
  br label %multiply
exchanged:
  %below = getelementptr i8, ptr %row, i64 256
  %upper.exchanged = load <16 x i16>, ptr %row, align 2
  %lower.exchanged = load <16 x i16>, ptr %below, align 2
  br label %multiply
multiply:
  %upper.bits = phi <16 x i16> [%upper.shared, %shared], [%upper.exchanged, %exchanged]
  %lower.bits = phi <16 x i16> [%lower.shared, %shared], [%lower.exchanged, %exchanged]
  %upper = call <16 x float> @widened(<16 x i16> %upper.bits, i1 %bfloat)
  %lower = call <16 x float> @widened(<16 x i16> %lower.bits, i1 %bfloat)
  %mine = lshr i64 %columns, 2
  br label %column
column:  ; Sum 4n + 2 half + pair is of the column 8n + 2 member + pair.
  %turn = phi i64 [0, %multiply], [%following, %column]
  %pair = and i64 %turn, 1
  %piece = lshr i64 %turn, 1
  %eights = shl i64 %piece, 3
  %twos = shl i64 %member, 1
  %even = add i64 %eights, %twos
  %position = add i64 %even, %pair
  %bits = call <16 x i16> @steps_of(ptr %thread, i64 %right, i64 %position, i1 %right.turned)
  %factor = call <16 x float> @widened(<16 x i16> %bits, i1 %bfloat)
  %upper.sum = getelementptr [4 x float], ptr %sums, i64 %piece, i64 %pair
  %lower.sum = getelementptr float, ptr %upper.sum, i64 2
  call void @add_products(ptr %upper.sum, <16 x float> %upper, <16 x float> %factor)
  call void @add_products(ptr %lower.sum, <16 x float> %lower, <16 x float> %factor)
  %following = add i64 %turn, 1
  %more = icmp ult i64 %following, %mine
  br i1 %more, label %column, label %done
done:
  ret void
}

; The element of a tile at a row or column and a step, by the PTX manual's canonical layouts.
define internal ptr @element(ptr %thread, i64 %descriptor, i64 %side, i64 %step, i1 %turned) alwaysinline {
  %start.raw = shl i64 %descriptor, 4
  %start = and i64 %start.raw, 262128
  %leading.raw = lshr i64 %descriptor, 12
  %leading = and i64 %leading.raw, 262128
  %stride.raw = lshr i64 %descriptor, 28
  %stride = and i64 %stride.raw, 262128
  %mode = lshr i64 %descriptor, 62
  %width = lshr i64 256, %mode
  %row = select i1 %turned, i64 %step, i64 %side
  %column = select i1 %turned, i64 %side, i64 %step
  %bytes = shl i64 %column, 1
  %panel = udiv i64 %bytes, %width
  %inside = urem i64 %bytes, %width
  %eight = lshr i64 %row, 3
  %one = and i64 %row, 7
  %a = mul i64 %panel, %leading
  %b = mul i64 %eight, %stride
  %c = mul i64 %one, %width
  %ab = add i64 %a, %b
  %ci = add i64 %c, %inside
  %offset = add i64 %ab, %ci
  %plain = add i64 %start, %offset
  %high = lshr i64 %plain, 3
  %pieces = sub i64 %width, 16
  %flips = and i64 %high, %pieces
  %swizzled = xor i64 %plain, %flips
  %block = load ptr, ptr %thread->block
  %size = load i64, ptr %block->shared_bytes
  %outside = icmp uge i64 %swizzled, %size
  stop if %outside: $SHARED_RANGE, %swizzled, 2
  %shared = load ptr, ptr %block->shared
  %pointer = getelementptr i8, ptr %shared, i64 %swizzled
  ret ptr %pointer
}

define internal <16 x i16> @steps_of(ptr %thread, i64 %descriptor, i64 %side, i1 %turned) {
entry:
  br label %next
next:
  %step = phi i64 [0, %entry], [%following, %next]
  %before = phi <16 x i16> [poison, %entry], [%after, %next]
  %pointer = call ptr @element(ptr %thread, i64 %descriptor, i64 %side, i64 %step, i1 %turned)
  %bits = load i16, ptr %pointer
  %after = insertelement <16 x i16> %before, i16 %bits, i64 %step
  %following = add i64 %step, 1
  %more = icmp ult i64 %following, 16
  br i1 %more, label %next, label %done
done:
  ret <16 x i16> %after
}

define internal <16 x float> @widened(<16 x i16> %bits, i1 %bfloat) alwaysinline {
  %halves = bitcast <16 x i16> %bits to <16 x half>
  %float16 = fpext <16 x half> %halves to <16 x float>
  %low = zext <16 x i16> %bits to <16 x i32>
  %high = shl <16 x i32> %low, splat (i32 16)
  %bfloat16 = bitcast <16 x i32> %high to <16 x float>
  %result = select i1 %bfloat, <16 x float> %bfloat16, <16 x float> %float16
  ret <16 x float> %result
}

define internal void @add_products(ptr %sum, <16 x float> %a, <16 x float> %b) alwaysinline {
  %before = load float, ptr %sum
  %terms = fmul <16 x float> %a, %b
  %after = call reassoc float @llvm.vector.reduce.fadd.v16f32(float %before, <16 x float> %terms)
  store float %after, ptr %sum
  ret void
}

; A read may happen at any time until the wait, so it is checked for races both now and then.
define internal void @begin_reading(ptr %thread, i64 %descriptor, i64 %size, i1 %turned) {
  %signed = sub i64 0, %size
  %extent = select i1 %turned, i64 %signed, i64 %size
  %one = insertvalue [2 x i64] poison, i64 %descriptor, 0
  %both = insertvalue [2 x i64] %one, i64 %extent, 1
  store [2 x i64] %both, ptr %thread->cell, align 1
  call void @read_tile(ptr %thread, ptr null, i64 0)
  call void @tw_defer(ptr %thread, i64 $PRODUCTS, ptr @read_tile, ptr null)
  ret void
}

; The thread's cell has a descriptor, and the tile's rows or columns, negated if it is transposed. Lanes take turns.
define internal void @read_tile(ptr %thread, ptr %unused, i64 %alignment) {
entry:
  %both = load [2 x i64], ptr %thread->cell, align 1
  %descriptor = extractvalue [2 x i64] %both, 0
  %extent = extractvalue [2 x i64] %both, 1
  %turned = icmp slt i64 %extent, 0
  %size = call i64 @llvm.abs.i64(i64 %extent, i1 false)
  %pieces = shl i64 %size, 1
  %number = load i64, ptr %thread->number
  %lane = and i64 %number, 31
  br label %test
test:
  %piece = phi i64 [%lane, %entry], [%following, %read]
  %more = icmp ult i64 %piece, %pieces
  br i1 %more, label %read, label %done
read:
  %half = lshr i64 %piece, 1
  %eight = and i64 %half, -8
  %side = select i1 %turned, i64 %eight, i64 %half
  %any = and i64 %piece, 15
  %odd = and i64 %piece, 1
  %second = shl i64 %odd, 3
  %step = select i1 %turned, i64 %any, i64 %second
  %pointer = call ptr @element(ptr %thread, i64 %descriptor, i64 %side, i64 %step, i1 %turned)
  call void @tw_read_shared_together_16(ptr %thread, ptr %pointer)
  %following = add i64 %piece, 32
  br label %test
done:
  ret void
}
