; The functions that the header adds for a model with dynamic shapes or state.

define ptr @${NAME}_dimension(i32 %index) nounwind {
  %dimension = getelementptr %Dimension, ptr @dimensions, i32 %index
  %exists = icmp ult i32 %index, $DIMENSIONS
  %result = select i1 %exists, ptr %dimension, ptr null
  ret ptr %result
}

define i32 @${NAME}_set_sizes(ptr %handle, ptr %sizes) nounwind {
  %status = call i32 @perform_exclusively(ptr %handle, i64 $DO_SET_SIZES, ptr %sizes)
  ret i32 %status
}

define i32 @${NAME}_set_shapes(ptr %handle, ptr %shapes) nounwind {
  %status = call i32 @perform_exclusively(ptr %handle, i64 $DO_SET_SHAPES, ptr %shapes)
  ret i32 %status
}

define i32 @${NAME}_reset(ptr %handle) nounwind {
  %status = call i32 @perform_exclusively(ptr %handle, i64 $DO_RESET, ptr null)
  ret i32 %status
}

define internal i32 @perform_exclusively(ptr %handle, i64 %routine, ptr %argument) nounwind {
  %first = inttoptr i64 %routine to ptr
  %status = call i32 @exclusively(ptr %handle, ptr @perform_numbered, ptr %first, ptr %argument)
  ret i32 %status
}

define internal i32 @perform_numbered(ptr %handle, ptr %first, ptr %argument) nounwind {
  %routine = ptrtoint ptr %first to i64
  %status = call i32 @perform(ptr %handle, i64 %routine, ptr %argument)
  ret i32 %status
}

define i32 @${NAME}_prepare(ptr %handle, ptr %inputs) nounwind {
  %status = call i32 @exclusively(ptr %handle, ptr @prepare, ptr %inputs, ptr null)
  ret i32 %status
}

define internal i32 @prepare(ptr %handle, ptr %inputs, ptr %unused) nounwind {
  %status = call i32 @size(ptr %handle, ptr %inputs, i64 $DO_PUBLISH)
  ret i32 %status
}

define ptr @${NAME}_current_input(ptr %handle, i32 %index) nounwind {
  %port = call ptr @current_port(ptr %handle, i32 %index, i64 0, i32 $INPUTS)
  ret ptr %port
}

define ptr @${NAME}_current_output(ptr %handle, i32 %index) nounwind {
  %port = call ptr @current_port(ptr %handle, i32 %index, i64 $FIRST_OUTPUT, i32 $OUTPUTS)
  ret ptr %port
}

define ptr @${NAME}_result(ptr %handle, i32 %index) nounwind {
entry:
  %port = call ptr @${NAME}_current_output(ptr %handle, i32 %index)
  %none = icmp eq ptr %port, null
  br i1 %none, label %nothing, label %found
nothing:
  ret ptr null
found:
  %bases = getelementptr i64, ptr %handle, i64 $PORT_BASES
  %outputs = getelementptr i64, ptr %bases, i64 $FIRST_OUTPUT
  %result.at = getelementptr i64, ptr %outputs, i32 %index
  %result = load ptr, ptr %result.at
  ret ptr %result
}

define internal ptr @current_port(ptr %handle, i32 %index, i64 %first, i32 %count) nounwind {
entry:
  %has.handle = icmp ne ptr %handle, null
  %in.range = icmp ult i32 %index, %count
  %exists = and i1 %has.handle, %in.range
  br i1 %exists, label %found, label %nothing
nothing:
  ret ptr null
found:
  %all = call ptr @current_ports(ptr %handle)
  %ports = getelementptr %Port, ptr %all, i64 %first
  %port = getelementptr %Port, ptr %ports, i32 %index
  ret ptr %port
}

define ptr @${NAME}_error(ptr %handle) nounwind {
entry:
  %none = icmp eq ptr %handle, null
  br i1 %none, label %nothing, label %found
nothing:
  %misused = call ptr @${NAME}_message(i32 $TW_BAD_ARGUMENT)
  ret ptr %misused
found:
  %why.at = getelementptr %Handle, ptr %handle, i64 0, i32 5
  %status.at = getelementptr %Handle, ptr %handle, i64 0, i32 6
  %why = load ptr, ptr %why.at
  %status = load i32, ptr %status.at
  %general = call ptr @${NAME}_message(i32 %status)
  %unsaid = icmp eq ptr %why, null
  %result = select i1 %unsaid, ptr %general, ptr %why
  ret ptr %result
}
