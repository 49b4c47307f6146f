; Where the sizes of the dimensions come from: the caller, who sets them or the inputs' shapes, and numbers in inputs.

define ptr @${NAME}_dimension(i32 %index) nounwind {
  %dimension = getelementptr %Dimension, ptr @dimensions, i32 %index
  %exists = icmp ult i32 %index, $DIMENSIONS
  %result = select i1 %exists, ptr %dimension, ptr null
  ret ptr %result
}

define i32 @${NAME}_set_sizes(ptr %handle, ptr %sizes) nounwind {
  %status = call i32 @exclusively(ptr %handle, ptr @set, ptr @take_sizes, ptr %sizes)
  ret i32 %status
}

define i32 @${NAME}_set_shapes(ptr %handle, ptr %shapes) nounwind {
  %status = call i32 @exclusively(ptr %handle, ptr @set, ptr @take_shapes, ptr %shapes)
  ret i32 %status
}

; A failure leaves no sizes, so that a caller who misses it cannot run with the old ones on arrays made for the new.
define internal i32 @set(ptr %handle, ptr %take, ptr %list) nounwind {
entry:
  %given = getelementptr %Sized, ptr %handle, i64 0, i32 2
  %sizes = getelementptr %Sized, ptr %handle, i64 0, i32 3
  call void @forget(ptr %given)
  call void @forget(ptr %sizes)
  %taken = call i32 %take(ptr %handle, ptr %list)
  switch i32 %taken, label %done [i32 0, label %inputs]
inputs:
  %shaped = call i32 @each(ptr %handle, i64 0, i64 $INPUTS, ptr @shape_input, ptr null)
  switch i32 %shaped, label %done [i32 0, label %keep]
keep:
  call ptr @memcpy(ptr %given, ptr %sizes, i64 $SIZES_BYTES)
  br label %done
done:
  %status = phi i32 [%taken, %entry], [%shaped, %inputs], [0, %keep]
  ret i32 %status
}

define internal void @forget(ptr %sizes) nounwind {
  call ptr @memset(ptr %sizes, i32 -1, i64 $SIZES_BYTES)
  ret void
}

define internal i32 @take_sizes(ptr %handle, ptr %list) nounwind {
  %status = call i32 @each(ptr %handle, i64 0, i64 $DIMENSIONS, ptr @take_size, ptr %list)
  ret i32 %status
}

define internal i32 @take_size(ptr %handle, i64 %n, ptr %list) nounwind {
entry:
  %no.list = icmp eq ptr %list, null
  br i1 %no.list, label %misused, label %take
misused:
  ret i32 $TW_BAD_ARGUMENT
take:
  %item = getelementptr i64, ptr %list, i64 %n
  %size = load i64, ptr %item
  %size.at = getelementptr %Sized, ptr %handle, i64 0, i32 3, i64 %n
  store i64 %size, ptr %size.at
  %status = call i32 @check_range(ptr %handle, i64 %n, i64 %size)
  ret i32 %status
}

define internal i32 @take_shapes(ptr %handle, ptr %list) nounwind {
  %status = call i32 @each(ptr %handle, i64 0, i64 $INPUTS, ptr @take_shape, ptr %list)
  ret i32 %status
}

; An input of fixed shape needs none.
define internal i32 @take_shape(ptr %handle, i64 %n, ptr %list) nounwind {
entry:
  %no.list = icmp eq ptr %list, null
  br i1 %no.list, label %misused, label %look
look:
  %item = getelementptr ptr, ptr %list, i64 %n
  %shape = load ptr, ptr %item
  %no.shape = icmp eq ptr %shape, null
  br i1 %no.shape, label %absent, label %take
take:
  %sizes = getelementptr %Sized, ptr %handle, i64 0, i32 3
  %status = call i32 @agree(ptr %handle, i64 %n, ptr %shape, ptr %sizes)
  ret i32 %status
absent:
  %bytes.at = getelementptr %Port, ptr @ports, i64 %n, i32 4
  %bytes = load i64, ptr %bytes.at
  %is.open = icmp slt i64 %bytes, 0
  br i1 %is.open, label %misused, label %done
done:
  ret i32 0
misused:
  ret i32 $TW_BAD_ARGUMENT
}

; Checks a shape for the input `n`, and adds what it says of the dimensions to `sizes`.
define internal i32 @agree(ptr %handle, i64 %n, ptr %shape, ptr %sizes) nounwind {
entry:
  %port.at = getelementptr %Port, ptr @ports, i64 %n
  %port = load %Port, ptr %port.at
  %input = extractvalue %Port %port, 0
  %rank = extractvalue %Port %port, 2
  %declared = extractvalue %Port %port, 3
  %axes = call ptr @axes(ptr %handle, i64 %n)
  br label %next
next:
  %axis = phi i64 [0, %entry], [%axis.next, %fixed], [%axis.next, %compare]
  %more = icmp slt i64 %axis, %rank
  br i1 %more, label %look, label %done
look:
  %axis.next = add i64 %axis, 1
  %size.at = getelementptr i64, ptr %shape, i64 %axis
  %size = load i64, ptr %size.at
  %d.at = getelementptr i64, ptr %axes, i64 %axis
  %d = load i64, ptr %d.at
  %is.fixed = icmp slt i64 %d, 0
  br i1 %is.fixed, label %fixed, label %open
fixed:
  %wanted.at = getelementptr i64, ptr %declared, i64 %axis
  %wanted = load i64, ptr %wanted.at
  %fits = icmp eq i64 %size, %wanted
  br i1 %fits, label %next, label %other.shape
open:
  %in.range = call i32 @check_range(ptr %handle, i64 %d, i64 %size)
  switch i32 %in.range, label %refused [i32 0, label %compare]
compare:
  %known.at = getelementptr i64, ptr %sizes, i64 %d
  %known = load i64, ptr %known.at
  store i64 %size, ptr %known.at
  %is.new = icmp slt i64 %known, 0
  %same = icmp eq i64 %known, %size
  %agrees = or i1 %is.new, %same
  br i1 %agrees, label %next, label %disagree
other.shape:
  call void (ptr, ptr, ...) @say(ptr %handle, ptr @say.fixed, i64 %axis, ptr %input, i64 %size, i64 %wanted)
  br label %refused
disagree:
  %dimension.at = getelementptr %Dimension, ptr @dimensions, i64 %d
  %dimension = load %Dimension, ptr %dimension.at
  %name = extractvalue %Dimension %dimension, 0
  %first = extractvalue %Dimension %dimension, 3
  call void (ptr, ptr, ...) @say(ptr %handle, ptr @say.disagree, ptr %name, i64 %known, ptr %first, i64 %size,
    ptr %input)
  br label %refused
refused:
  ret i32 $TW_BAD_SIZE
done:
  ret i32 0
}

define internal i32 @check_range(ptr %handle, i64 %n, i64 %size) nounwind {
entry:
  %dimension.at = getelementptr %Dimension, ptr @dimensions, i64 %n
  %dimension = load %Dimension, ptr %dimension.at
  %least = extractvalue %Dimension %dimension, 1
  %most = extractvalue %Dimension %dimension, 2
  %below = icmp slt i64 %size, %least
  %above = icmp sgt i64 %size, %most
  %outside = or i1 %below, %above
  br i1 %outside, label %refuse, label %done
refuse:
  %name = extractvalue %Dimension %dimension, 0
  call void (ptr, ptr, ...) @say(ptr %handle, ptr @say.range, ptr %name, i64 %size, i64 %least, i64 %most)
  ret i32 $TW_BAD_SIZE
done:
  ret i32 0
}

define internal i32 @check_set(ptr %handle, i64 %n, ptr %sizes) nounwind {
entry:
  %size.at = getelementptr i64, ptr %sizes, i64 %n
  %size = load i64, ptr %size.at
  %unset = icmp slt i64 %size, 0
  br i1 %unset, label %refuse, label %done
refuse:
  %name.at = getelementptr %Dimension, ptr @dimensions, i64 %n
  %name = load ptr, ptr %name.at
  call void (ptr, ptr, ...) @say(ptr %handle, ptr @say.unset, ptr %name)
  ret i32 $TW_NOT_PREPARED
done:
  ret i32 0
}

; If the dimension `n` is a number in one of the caller's inputs or in the state, reads it from there.
define internal i32 @read_element(ptr %handle, i64 %n, ptr %inputs) nounwind {
entry:
  %word = alloca i64
  %dimension.at = getelementptr %Dimension, ptr @dimensions, i64 %n
  %dimension = load %Dimension, ptr %dimension.at
  %name = extractvalue %Dimension %dimension, 0
  %input = extractvalue %Dimension %dimension, 4
  %element = extractvalue %Dimension %dimension, 5
  %is.signed = extractvalue %Dimension %dimension, 6
  %is.size = icmp slt i64 %input, 0
  br i1 %is.size, label %done, label %measure
measure:
  %port.at = call ptr @port(ptr %handle, i64 %input)
  %port = load %Port, ptr %port.at
  %bytes = extractvalue %Port %port, 4
  %width = extractvalue %Port %port, 5
  %count = sdiv i64 %bytes, %width
  %exists = icmp slt i64 %element, %count
  br i1 %exists, label %find, label %too.short
find:
  %slot = sub i64 %input, $INPUTS
  %is.state = icmp sge i64 %slot, 0
  %state = getelementptr %Sized, ptr %handle, i64 0, i32 11, i64 %slot
  %item = getelementptr ptr, ptr %inputs, i64 %input
  %has.list = icmp ne ptr %inputs, null
  %findable = or i1 %is.state, %has.list
  br i1 %findable, label %look, label %unseen
look:
  %data.at = select i1 %is.state, ptr %state, ptr %item
  %data = load ptr, ptr %data.at
  %no.data = icmp eq ptr %data, null
  br i1 %no.data, label %unseen, label %read
read:
  %offset = mul i64 %element, %width
  %source = getelementptr i8, ptr %data, i64 %offset
  store i64 0, ptr %word
  call ptr @memcpy(ptr %word, ptr %source, i64 %width)
  %unsigned = load i64, ptr %word
  %bits = mul i64 %width, 8
  %unused = sub i64 64, %bits
  %high = shl i64 %unsigned, %unused
  %signed = ashr i64 %high, %unused
  %size = select i1 %is.signed, i64 %signed, i64 %unsigned
  %size.at = getelementptr %Sized, ptr %handle, i64 0, i32 3, i64 %n
  store i64 %size, ptr %size.at
  %negative = icmp slt i64 %size, 0  ; A requirement refuses that, in its own words.
  br i1 %negative, label %done, label %check
check:
  %status = call i32 @check_range(ptr %handle, i64 %n, i64 %size)
  ret i32 %status
too.short:
  call void (ptr, ptr, ...) @say(ptr %handle, ptr @say.no_element, ptr %name)
  ret i32 $TW_BAD_SIZE
unseen:
  call void (ptr, ptr, ...) @say(ptr %handle, ptr @say.no_input, ptr %name)
  ret i32 $TW_BAD_ARGUMENT
done:
  ret i32 0
}
