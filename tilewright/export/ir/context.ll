; The functions that the header of every export has.
;
; An export's functions are LLVM IR so that it needs no C compiler, and they are compiled for the oldest CPU of the
; architecture, since they run before anything is known of this one. interface.py joins the files of this folder, fills
; in the names that start with a dollar sign, and appends the model's tables and @read_features.
; The model itself is bytecode for the interpreter that Python uses too. These files only start its routines.

%Port = type { ptr, ptr, i64, ptr, i64, i64 }  ; name, dtype, rank, shape, bytes, bytes of an element
%Dimension = type { ptr, i64, i64 }  ; name, least, most
%Fault = type { i64, ptr }  ; its status, and the pieces of its message or null
%Piece = type { ptr, i64 }  ; a text, and the register whose value follows it, or -1 at the end
%Variant = type {
  ptr, [$FEATURE_WORDS x i64],  ; 0: its CPU's name, 1: the features that it needs
  ptr, ptr, ptr, ptr,  ; 2: the interpreter, 3: tw_parallel_for, 4: tw_pool_start, 5: tw_pool_stop
  ptr, ptr, ptr,  ; 6: the bytecode, 7: where each routine starts, 8: what it means if each step fails
  i64, i64, i64,  ; 9: its weights' offset in the file, 10: their size, 11: their checksum
  ptr, ptr, i64  ; 12: the kernels, 13: the faults, 14: the first register of the ports' records
}
%Handle = type {
  [$REGISTERS x i64],  ; The frame.
  ptr, [$MESSAGE_BYTES x i8],  ; 1: the variant, 2: the message of a fault
  i32, i32, ptr,  ; 3: the process that has the threads, 4: whether a call is running, 5: why the last one failed
  i32, ptr, i64,  ; 6: the status of the last call, 7: the monitor of the weights, 8: its stamp when they were last checked
  ptr, [$ENTRIES x ptr]  ; 9: the device, 10: the code that is loaded on it
}

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare ptr @memset(ptr, i32, i64)
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @munmap(ptr, i64)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)

define i32 @${NAME}_create(ptr %path, i32 %asked, ptr %result) nounwind {
entry:
  %no.result = icmp eq ptr %result, null
  br i1 %no.result, label %misused, label %check
check:
  store ptr null, ptr %result
  %no.path = icmp eq ptr %path, null
  %too.many = icmp ugt i32 %asked, $MAX_THREADS
  %bad = or i1 %no.path, %too.many
  br i1 %bad, label %misused, label %choose
misused:
  ret i32 $TW_BAD_ARGUMENT
choose:
  %variant = call ptr @best_variant()
  %none = icmp eq ptr %variant, null
  br i1 %none, label %unsupported, label %allocate
unsupported:
  ret i32 $TW_UNSUPPORTED_CPU
allocate:
  %size = ptrtoint ptr getelementptr (%Handle, ptr null, i64 1) to i64
  %handle = call ptr @calloc(i64 1, i64 %size)
  %no.handle = icmp eq ptr %handle, null
  br i1 %no.handle, label %failed, label %weights
weights:
  %variant.at = getelementptr %Handle, ptr %handle, i64 0, i32 1
  store ptr %variant, ptr %variant.at
  %mapped = call i32 @map_weights(ptr %handle, ptr %path)
  %no.weights = icmp ne i32 %mapped, 0
  br i1 %no.weights, label %failed, label %pool
pool:
  %threads = call i64 @count_threads(i32 %asked)
  %has.pool = call i1 @make_pool(ptr %handle, ptr %variant, i64 %threads)
  br i1 %has.pool, label %memory, label %failed
memory:
  %ready = call i32 @set_up(ptr %handle, ptr %variant)
  switch i32 %ready, label %failed [i32 0, label %done]
failed:
  %status = phi i32 [$TW_OUT_OF_MEMORY, %allocate], [%mapped, %weights],
    [$TW_OUT_OF_MEMORY, %pool], [%ready, %memory]
  call void @${NAME}_destroy(ptr %handle)
  ret i32 %status
done:
  call void @start_threads(ptr %handle)
  store ptr %handle, ptr %result
  ret i32 0
}

define i32 @${NAME}_run(ptr %handle, ptr %inputs, ptr %outputs) nounwind {
  %status = call i32 @exclusively(ptr %handle, ptr @run_watched, ptr %inputs, ptr %outputs)
  ret i32 %status
}

; Frees whatever part of a handle exists.
define void @${NAME}_destroy(ptr %handle) nounwind {
entry:
  %none = icmp eq ptr %handle, null
  br i1 %none, label %done, label %release
release:
  call void @end_pool(ptr %handle)
  call i32 @perform(ptr %handle, i64 $DO_RELEASE, ptr null)
  call void @close_device(ptr %handle)
  call void @unmap_weights(ptr %handle)
  call void @free(ptr %handle)
  br label %done
done:
  ret void
}

define ptr @${NAME}_input(i32 %index) nounwind {
  %port = getelementptr %Port, ptr @ports, i32 %index
  %exists = icmp ult i32 %index, $INPUTS
  %result = select i1 %exists, ptr %port, ptr null
  ret ptr %result
}

define ptr @${NAME}_output(i32 %index) nounwind {
  %port = getelementptr %Port, ptr getelementptr (%Port, ptr @ports, i64 $FIRST_OUTPUT), i32 %index
  %exists = icmp ult i32 %index, $OUTPUTS
  %result = select i1 %exists, ptr %port, ptr null
  ret ptr %result
}

define ptr @${NAME}_cpu() nounwind {
entry:
  %variant = call ptr @best_variant()
  %none = icmp eq ptr %variant, null
  br i1 %none, label %nothing, label %found
nothing:
  ret ptr null
found:
  %name = load ptr, ptr %variant
  ret ptr %name
}

define ptr @${NAME}_failed_step(ptr %handle) nounwind {
entry:
  %none = icmp eq ptr %handle, null
  br i1 %none, label %nothing, label %found
nothing:
  ret ptr null
found:
  %name.at = getelementptr %Handle, ptr %handle, i64 0, i32 5
  %name = load ptr, ptr %name.at
  %status.at = getelementptr %Handle, ptr %handle, i64 0, i32 6
  %status = load i32, ptr %status.at
  %is.step = icmp eq i32 %status, $TW_INDEX_OUT_OF_RANGE
  %is.device = icmp eq i32 %status, $TW_DEVICE_FAILED
  %is.named = or i1 %is.step, %is.device
  %result = select i1 %is.named, ptr %name, ptr null
  ret ptr %result
}

; The message after the last is for numbers that are no status.
define ptr @${NAME}_message(i32 %status) nounwind {
  %wide = zext i32 %status to i64
  %position = call i64 @llvm.umin.i64(i64 %wide, i64 $STATUSES)
  %message.at = getelementptr ptr, ptr @messages, i64 %position
  %message = load ptr, ptr %message.at
  ret ptr %message
}

; The first variant whose features this CPU has, or null.
define internal ptr @best_variant() nounwind {
entry:
  %features = alloca <$FEATURE_WORDS x i64>
  store <$FEATURE_WORDS x i64> zeroinitializer, ptr %features
  call void @read_features(ptr %features)
  %has = load <$FEATURE_WORDS x i64>, ptr %features
  br label %try
try:
  %n = phi i64 [0, %entry], [%n.next, %next]
  %variant = getelementptr %Variant, ptr @variants, i64 %n
  %needs.at = getelementptr %Variant, ptr %variant, i64 0, i32 1
  %needs = load <$FEATURE_WORDS x i64>, ptr %needs.at, align 8
  %both = and <$FEATURE_WORDS x i64> %needs, %has
  %lacks = icmp ne <$FEATURE_WORDS x i64> %both, %needs
  %any = bitcast <$FEATURE_WORDS x i1> %lacks to i$FEATURE_WORDS
  %fits = icmp eq i$FEATURE_WORDS %any, 0
  br i1 %fits, label %found, label %next
next:
  %n.next = add i64 %n, 1
  %more = icmp ult i64 %n.next, $VARIANTS
  br i1 %more, label %try, label %found
found:
  %result = phi ptr [%variant, %try], [null, %next]
  ret ptr %result
}

define internal ptr @variant(ptr %handle) nounwind {
  %variant.at = getelementptr %Handle, ptr %handle, i64 0, i32 1
  %variant = load ptr, ptr %variant.at
  ret ptr %variant
}

; Returns a status. With dynamic shapes, the memory is mapped only once the sizes are known.
define internal i32 @set_up(ptr %handle, ptr %variant) nounwind {
entry:
  %v = load %Variant, ptr %variant
  %kernels = extractvalue %Variant %v, 12
  %kernels.at = getelementptr i64, ptr %handle, i64 $KERNELS
  %frame.at = getelementptr i64, ptr %handle, i64 $FRAME
  store ptr %kernels, ptr %kernels.at
  store ptr %handle, ptr %frame.at
  call i32 @perform(ptr %handle, i64 $DO_START, ptr null)
  call i32 @perform(ptr %handle, i64 $DO_DESCRIBE, ptr @ports)
  %opened = call i32 @open_device(ptr %handle)
  %failed = icmp ne i32 %opened, 0
  %is.all = or i1 %failed, $IS_SIZED
  br i1 %is.all, label %done, label %now
done:
  ret i32 %opened
now:
  %status = call i32 @perform(ptr %handle, i64 $DO_SIZE, ptr null)
  ret i32 %status
}

; The context's own ports, whose shapes follow the sizes.
define internal ptr @current_ports(ptr %handle) nounwind {
  %variant = call ptr @variant(ptr %handle)
  %first.at = getelementptr %Variant, ptr %variant, i64 0, i32 14
  %first = load i64, ptr %first.at
  %ports = getelementptr i64, ptr %handle, i64 %first
  ret ptr %ports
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
