; A context's own ports, whose shapes follow the sizes. One whose shape is not known has -1 bytes.

define ptr @${NAME}_current_input(ptr %handle, i32 %index) nounwind {
  %port = call ptr @public_port(ptr %handle, i32 %index, i64 0, i32 $INPUTS)
  ret ptr %port
}

define ptr @${NAME}_current_output(ptr %handle, i32 %index) nounwind {
  %port = call ptr @public_port(ptr %handle, i32 %index, i64 $FIRST_OUTPUT, i32 $OUTPUTS)
  ret ptr %port
}

define internal ptr @public_port(ptr %handle, i32 %index, i64 %first, i32 %count) nounwind {
  %ports = call ptr @port(ptr %handle, i64 %first)
  %port = getelementptr %Port, ptr %ports, i32 %index
  %has.handle = icmp ne ptr %handle, null
  %in.range = icmp ult i32 %index, %count
  %exists = and i1 %has.handle, %in.range
  %result = select i1 %exists, ptr %port, ptr null
  ret ptr %result
}

define internal ptr @port(ptr %handle, i64 %n) nounwind {
  %port = getelementptr %Sized, ptr %handle, i64 0, i32 9, i64 %n
  ret ptr %port
}

define internal ptr @shape(ptr %handle, i64 %n) nounwind {
  %shape = getelementptr %Sized, ptr %handle, i64 0, i32 10, i64 %n
  ret ptr %shape
}

define internal i64 @bytes(ptr %handle, i64 %n) nounwind {
  %bytes.at = getelementptr %Sized, ptr %handle, i64 0, i32 9, i64 %n, i32 4
  %bytes = load i64, ptr %bytes.at
  ret i64 %bytes
}

define internal ptr @axes(ptr %handle, i64 %n) nounwind {
  %table.at = getelementptr %Sized, ptr %handle, i64 0, i32 1, i32 6
  %table = load ptr, ptr %table.at
  %axes.at = getelementptr ptr, ptr %table, i64 %n
  %axes = load ptr, ptr %axes.at
  ret ptr %axes
}

define internal i32 @copy_port(ptr %handle, i64 %n, ptr %unused) nounwind {
  %declared.at = getelementptr %Port, ptr @ports, i64 %n
  %declared = load %Port, ptr %declared.at
  %rank = extractvalue %Port %declared, 2
  %declared.shape = extractvalue %Port %declared, 3
  %shape = call ptr @shape(ptr %handle, i64 %n)
  %shape.bytes = mul i64 %rank, 8
  call ptr @memcpy(ptr %shape, ptr %declared.shape, i64 %shape.bytes)
  %own = insertvalue %Port %declared, ptr %shape, 3
  %port = call ptr @port(ptr %handle, i64 %n)
  store %Port %own, ptr %port
  ret i32 0
}

define internal i32 @shape_input(ptr %handle, i64 %n, ptr %unused) nounwind {
  %axes = call ptr @axes(ptr %handle, i64 %n)
  %sizes = getelementptr %Sized, ptr %handle, i64 0, i32 3
  %status = call i32 @reshape(ptr %handle, i64 %n, ptr %axes, ptr %sizes, ptr @callers.dimensions)
  ret i32 %status
}

define internal i32 @shape_output(ptr %handle, i64 %n, ptr %unused) nounwind {
  %axes = call ptr @axes(ptr %handle, i64 %n)
  %values = getelementptr %Sized, ptr %handle, i64 0, i32 5
  %status = call i32 @reshape(ptr %handle, i64 %n, ptr %axes, ptr %values, ptr @all.dimensions)
  ret i32 %status
}

; Each of the `axes` that is not -1 takes that one of the `numbers`. A refusal names the dimensions in `causes`.
define internal i32 @reshape(ptr %handle, i64 %n, ptr %axes, ptr %numbers, ptr %causes) nounwind {
entry:
  %port.at = call ptr @port(ptr %handle, i64 %n)
  %port = load %Port, ptr %port.at
  %rank = extractvalue %Port %port, 2
  %shape = extractvalue %Port %port, 3
  %width = extractvalue %Port %port, 5
  %bytes.at = getelementptr %Port, ptr %port.at, i64 0, i32 4
  br label %next
next:
  %axis = phi i64 [0, %entry], [%axis.next, %multiply]
  %bytes = phi i64 [%width, %entry], [%bytes.next, %multiply]
  %more = icmp slt i64 %axis, %rank
  br i1 %more, label %multiply, label %done
multiply:
  %size.at = getelementptr i64, ptr %shape, i64 %axis
  %which.at = getelementptr i64, ptr %axes, i64 %axis
  %which = load i64, ptr %which.at
  %number.at = getelementptr i64, ptr %numbers, i64 %which
  %is.fixed = icmp slt i64 %which, 0
  %source = select i1 %is.fixed, ptr %size.at, ptr %number.at
  %size = load i64, ptr %source
  store i64 %size, ptr %size.at
  %wide.size = zext i64 %size to i128  ; A negative one is so too large.
  %wide.bytes = zext i64 %bytes to i128
  %product = mul i128 %wide.size, %wide.bytes
  %bytes.next = trunc i128 %product to i64
  %axis.next = add i64 %axis, 1
  %fits = icmp ule i128 %product, $MAX_VALUE
  br i1 %fits, label %next, label %refuse
refuse:
  store i64 -1, ptr %bytes.at
  %status = call i32 @refuse_sizes(ptr %handle, ptr @say.too_large, ptr @say.when, ptr %causes)
  ret i32 %status
done:
  store i64 %bytes, ptr %bytes.at
  ret i32 0
}

; The caller's memory is for the shape that `prepare` last reported, so no other may be written.
define internal i32 @check_prepared(ptr %handle, i64 %n, ptr %unused) nounwind {
entry:
  %port.at = call ptr @port(ptr %handle, i64 %n)
  %port = load %Port, ptr %port.at
  %rank = extractvalue %Port %port, 2
  %shape = extractvalue %Port %port, 3
  %bytes = extractvalue %Port %port, 4
  %axes = call ptr @axes(ptr %handle, i64 %n)
  %unknown = icmp slt i64 %bytes, 0
  br i1 %unknown, label %refuse, label %next
next:
  %axis = phi i64 [0, %entry], [%axis.next, %compare]
  %more = icmp slt i64 %axis, %rank
  br i1 %more, label %compare, label %done
compare:
  %reported.at = getelementptr i64, ptr %shape, i64 %axis
  %reported = load i64, ptr %reported.at
  %formula.at = getelementptr i64, ptr %axes, i64 %axis
  %formula = load i64, ptr %formula.at
  %size = call i64 @value(ptr %handle, i64 %formula)
  %axis.next = add i64 %axis, 1
  %same = icmp eq i64 %size, %reported
  br i1 %same, label %next, label %refuse
refuse:
  %name = extractvalue %Port %port, 0
  call void (ptr, ptr, ...) @say(ptr %handle, ptr @say.unprepared, ptr %name)
  ret i32 $TW_NOT_PREPARED
done:
  ret i32 0
}
