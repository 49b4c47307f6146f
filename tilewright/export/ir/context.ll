; The functions that the header of every export has.
;
; An export's functions are LLVM IR so that it needs no C compiler, and they are compiled for the oldest CPU of the
; architecture, since they run before anything is known of this one. interface.py joins the files of this folder, fills
; in the names that start with a dollar sign, and appends the model's tables and @read_features.
;
; @handle.bytes, @set_up, @run and @tear_down come from fixed.ll or, with open dimensions or state, from sized.ll.

%Port = type { ptr, ptr, i64, ptr, i64, i64 }  ; name, dtype, rank, shape, bytes, bytes of an element
%Block = type { ptr, i64 }  ; Mapped memory, or null, and its size.
%Variant = type {
  ptr, [$FEATURE_WORDS x i64],  ; 0: its CPU's name, 1: the features that it needs
  ptr, ptr, ptr, ptr,  ; 2: tw_run, 3: tw_parallel_for, 4: tw_pool_start, 5: tw_pool_stop
  ptr, i64, ptr,  ; 6: the table of steps, 7: their number, 8: what it means if each fails
  i64, i64, i64,  ; 9: its weights' offset in the file, 10: their size, 11: their checksum
  i64, i64, i64,  ; 12: bytes of the arena, 13: of scratch memory, 14: of each thread's scratch memory
  ptr  ; 15: the %Sizing of sized.ll, which then decides those three; or null
}
%Handle = type {
  { ptr, ptr, ptr, i64, ptr },  ; The %Context of support.ll.
  ptr, i64, %Block,  ; 1: the variant, 2: threads, 3: the arena and all scratch memory
  i32, i32, ptr,  ; 4: the process that has the threads, 5: whether a call is running, 6: why the last one failed
  [$BASES x ptr], [$ARGUMENTS x i64],
  %Block, i32,  ; 9: the pool, 10: the status of the last call
  ptr, i64  ; 11: the guard of the weights, 12: its stamp when they were last checked
}

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare ptr @memset(ptr, i32, i64)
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
  %size = load i64, ptr @handle.bytes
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
  %has.memory = call i1 @set_up(ptr %handle, ptr %variant)
  br i1 %has.memory, label %done, label %failed
failed:
  %status = phi i32 [$TW_OUT_OF_MEMORY, %allocate], [%mapped, %weights],
    [$TW_OUT_OF_MEMORY, %pool], [$TW_OUT_OF_MEMORY, %memory]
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
  %memory = getelementptr %Handle, ptr %handle, i64 0, i32 3
  call void @end_pool(ptr %handle)
  call void @tear_down(ptr %handle)
  call void @release(ptr %memory)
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
  %name.at = getelementptr %Handle, ptr %handle, i64 0, i32 6
  %name = load ptr, ptr %name.at
  %status.at = getelementptr %Handle, ptr %handle, i64 0, i32 10
  %status = load i32, ptr %status.at
  %is.step = icmp eq i32 %status, $TW_INDEX_OUT_OF_RANGE
  %result = select i1 %is.step, ptr %name, ptr null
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
