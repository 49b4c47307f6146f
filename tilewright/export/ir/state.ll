; What a context keeps between calls. Each slot has a block for its value and, unless that is updated in place, one for
; the next, which takes its place once a call has succeeded.

define i32 @${NAME}_reset(ptr %handle) nounwind {
  %status = call i32 @exclusively(ptr %handle, ptr @reset, ptr null, ptr null)
  ret i32 %status
}

define internal i32 @reset(ptr %handle, ptr %unused, ptr %also.unused) nounwind {
  %started.at = getelementptr %Sized, ptr %handle, i64 0, i32 12
  store i1 false, ptr %started.at
  call i32 @each(ptr %handle, i64 0, i64 $SLOTS, ptr @release_slot, ptr null)
  ret i32 0
}

define internal i32 @release_slot(ptr %handle, i64 %n, ptr %unused) nounwind {
  %block = getelementptr %Sized, ptr %handle, i64 0, i32 11, i64 %n, i64 0
  %next.block = getelementptr %Sized, ptr %handle, i64 0, i32 11, i64 %n, i64 1
  call void @release(ptr %block)
  call void @release(ptr %next.block)
  ret i32 0
}

; Adds the state's dimensions to `sizes`. Until a call has succeeded it is made anew, with the sizes that the caller
; has set, and otherwise the least.
define internal i32 @sizes_of_state(ptr %handle, ptr %sizes) nounwind {
entry:
  %started.at = getelementptr %Sized, ptr %handle, i64 0, i32 12
  %started = load i1, ptr %started.at
  br i1 %started, label %measure, label %start
start:
  call i32 @each(ptr %handle, i64 $DIMENSIONS, i64 $ALL_DIMENSIONS, ptr @take_least, ptr %sizes)
  %made = call i32 @each(ptr %handle, i64 0, i64 $SLOTS, ptr @start_slot, ptr null)
  ret i32 %made
measure:
  %agreed = call i32 @each(ptr %handle, i64 $INPUTS, i64 $FIRST_OUTPUT, ptr @measure_state, ptr %sizes)
  ret i32 %agreed
}

define internal i32 @take_least(ptr %handle, i64 %n, ptr %sizes) nounwind {
  %least.at = getelementptr %Dimension, ptr @dimensions, i64 %n, i32 1
  %least = load i64, ptr %least.at
  %size.at = getelementptr i64, ptr %sizes, i64 %n
  store i64 %least, ptr %size.at
  ret i32 0
}

define internal i32 @measure_state(ptr %handle, i64 %input, ptr %sizes) nounwind {
  %shape = call ptr @shape(ptr %handle, i64 %input)
  %status = call i32 @agree(ptr %handle, i64 %input, ptr %shape, ptr %sizes)
  ret i32 %status
}

define internal i32 @start_slot(ptr %handle, i64 %n, ptr %unused) nounwind {
entry:
  call i32 @release_slot(ptr %handle, i64 %n, ptr null)
  %input = add i64 %n, $INPUTS
  %shaped = call i32 @shape_input(ptr %handle, i64 %input, ptr null)
  switch i32 %shaped, label %done [i32 0, label %map]
map:
  %block = getelementptr %Sized, ptr %handle, i64 0, i32 11, i64 %n, i64 0
  %mapped = call i32 @fit_state(ptr %handle, ptr %block, i64 %input)
  switch i32 %mapped, label %done [i32 0, label %look]
look:
  %slot = call %Slot @slot(ptr %handle, i64 %n)
  %offset = extractvalue %Slot %slot, 0
  %is.zeros = icmp slt i64 %offset, 0
  br i1 %is.zeros, label %done, label %copy
copy:
  %weights.at = getelementptr %Handle, ptr %handle, i64 0, i32 7, i64 $WEIGHTS
  %weights = load ptr, ptr %weights.at
  %initial = getelementptr i8, ptr %weights, i64 %offset
  %data = load ptr, ptr %block
  %bytes = call i64 @bytes(ptr %handle, i64 %input)
  call ptr @memcpy(ptr %data, ptr %initial, i64 %bytes)
  br label %done
done:
  %status = phi i32 [%shaped, %entry], [%mapped, %map], [0, %look], [0, %copy]
  ret i32 %status
}

; The next value must be such as the next call can take.
define internal i32 @shape_next_value(ptr %handle, i64 %n, ptr %unused) nounwind {
entry:
  %sizes = alloca %Sizes
  %input = add i64 %n, $INPUTS
  %output = add i64 %n, $FIRST_NEXT_STATE
  %shaped = call i32 @shape_output(ptr %handle, i64 %output, ptr null)
  switch i32 %shaped, label %done [i32 0, label %check]
check:
  call void @forget(ptr %sizes)
  %shape = call ptr @shape(ptr %handle, i64 %output)
  %fits = call i32 @agree(ptr %handle, i64 %input, ptr %shape, ptr %sizes)
  switch i32 %fits, label %explain [i32 0, label %done]
explain:
  %port = call ptr @port(ptr %handle, i64 %input)
  %name = load ptr, ptr %port
  call void (ptr, ptr, ...) @say(ptr %handle, ptr @say.next_value, ptr %name)
  br label %done
done:
  %status = phi i32 [%shaped, %entry], [0, %check], [%fits, %explain]
  ret i32 %status
}

; Finds room for the next value, and gives the kernels both addresses.
define internal i32 @bind_slot(ptr %handle, i64 %n, ptr %unused) nounwind {
  %input = add i64 %n, $INPUTS
  %output = add i64 %n, $FIRST_NEXT_STATE
  %block = getelementptr %Sized, ptr %handle, i64 0, i32 11, i64 %n, i64 0
  %next.block = call ptr @next_block(ptr %handle, i64 %n)
  %status = call i32 @fit_state(ptr %handle, ptr %next.block, i64 %output)
  %data = load ptr, ptr %block
  %next.data = load ptr, ptr %next.block
  %bases = getelementptr %Handle, ptr %handle, i64 0, i32 7, i64 $FIRST_PORT
  %data.at = getelementptr ptr, ptr %bases, i64 %input
  %next.data.at = getelementptr ptr, ptr %bases, i64 %output
  store ptr %data, ptr %data.at
  store ptr %next.data, ptr %next.data.at
  ret i32 %status
}

define internal void @advance(ptr %handle) nounwind {
  %started.at = getelementptr %Sized, ptr %handle, i64 0, i32 12
  store i1 true, ptr %started.at
  call i32 @each(ptr %handle, i64 0, i64 $SLOTS, ptr @advance_slot, ptr null)
  ret void
}

define internal i32 @advance_slot(ptr %handle, i64 %n, ptr %unused) nounwind {
  %block = getelementptr %Sized, ptr %handle, i64 0, i32 11, i64 %n, i64 0
  %next.block = call ptr @next_block(ptr %handle, i64 %n)
  %old = load %Block, ptr %block
  %new = load %Block, ptr %next.block
  store %Block %new, ptr %block
  store %Block %old, ptr %next.block
  %input = add i64 %n, $INPUTS
  %output = add i64 %n, $FIRST_NEXT_STATE
  %axes = call ptr @axes(ptr %handle, i64 %output)
  %values = getelementptr %Sized, ptr %handle, i64 0, i32 5
  %status = call i32 @reshape(ptr %handle, i64 %input, ptr %axes, ptr %values, ptr @all.dimensions)
  ret i32 %status
}

define internal %Slot @slot(ptr %handle, i64 %n) nounwind {
  %slots.at = getelementptr %Sized, ptr %handle, i64 0, i32 1, i32 5
  %slots = load ptr, ptr %slots.at
  %slot.at = getelementptr %Slot, ptr %slots, i64 %n
  %slot = load %Slot, ptr %slot.at
  ret %Slot %slot
}

define internal ptr @next_block(ptr %handle, i64 %n) nounwind {
  %slot = call %Slot @slot(ptr %handle, i64 %n)
  %in.place = extractvalue %Slot %slot, 1
  %which = select i1 %in.place, i64 0, i64 1
  %block = getelementptr %Sized, ptr %handle, i64 0, i32 11, i64 %n, i64 %which
  ret ptr %block
}

; Without huge pages, a cache takes memory only where it has been written.
define internal i32 @fit_state(ptr %handle, ptr %block, i64 %port) nounwind {
  %bytes = call i64 @bytes(ptr %handle, i64 %port)
  %fits = call i1 @grow(ptr %block, i64 %bytes, i32 15)  ; MADV_NOHUGEPAGE
  %status = select i1 %fits, i32 0, i32 $TW_OUT_OF_MEMORY
  ret i32 %status
}
