; The functions of the C header. They are LLVM IR so that an export needs no C compiler, and they are compiled for the
; oldest CPU of the architecture, since they run before anything is known of this one.
;
; interface.py fills in the names that start with a dollar sign, and appends the model's tables and @read_features.

%Port = type { ptr, ptr, i64, ptr, i64, i64 }  ; name, dtype, rank, shape, bytes, bytes of an element
%Variant = type {
  ptr, [$FEATURE_WORDS x i64],  ; 0: its CPU's name, 1: the features that it needs
  ptr, ptr, ptr, ptr,  ; 2: tw_run, 3: tw_parallel_for, 4: tw_pool_start, 5: tw_pool_stop
  ptr, i64, ptr,  ; 6: the table of steps, 7: their number, 8: their names
  i64, i64, i64,  ; 9: its weights' offset in the file, 10: their size, 11: their checksum
  i64, i64, i64  ; 12: bytes of the arena, 13: of scratch memory, 14: of each thread's scratch memory
}
%Handle = type {
  { ptr, ptr, ptr, i64, ptr },  ; The %Context of support.ll.
  ptr, i64, i64,  ; 1: the variant, 2: threads, 3: bytes mapped at the arena
  i32, i32, ptr,  ; 4: the process that has the threads, 5: whether a call is running, 6: the step that failed
  [$BASES x ptr], [$ARGUMENTS x i64]
}

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare ptr @memset(ptr, i32, i64)
declare i32 @open(ptr, i32, ...)
declare i32 @close(i32)
declare i64 @lseek(i32, i64, i32)
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @munmap(ptr, i64)
declare i32 @madvise(ptr, i64, i32)
declare i32 @getpid()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare ptr @fopen(ptr, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @fclose(ptr)
declare i64 @llvm.ctpop.i64(i64)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)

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
  %weights.at = getelementptr %Handle, ptr %handle, i64 0, i32 7, i64 $WEIGHTS
  %mapped = call i32 @map_weights(ptr %path, ptr %variant, ptr %weights.at)
  %no.weights = icmp ne i32 %mapped, 0
  br i1 %no.weights, label %failed, label %memory
memory:
  %threads = call i64 @count_threads(i32 %asked)
  %has.memory = call i1 @map_memory(ptr %handle, ptr %variant, i64 %threads)
  br i1 %has.memory, label %done, label %failed
failed:
  %status = phi i32 [$TW_OUT_OF_MEMORY, %allocate], [%mapped, %weights], [$TW_OUT_OF_MEMORY, %memory]
  call void @release(ptr %handle)
  ret i32 %status
done:
  call void @start_threads(ptr %handle)
  store ptr %handle, ptr %result
  ret i32 0
}

define i32 @${NAME}_run(ptr %handle, ptr %inputs, ptr %outputs) nounwind {
entry:
  %no.handle = icmp eq ptr %handle, null
  br i1 %no.handle, label %misused, label %claim
misused:
  ret i32 $TW_BAD_ARGUMENT
claim:
  %busy = getelementptr %Handle, ptr %handle, i64 0, i32 5
  %was.busy = atomicrmw xchg ptr %busy, i32 1 acquire
  %taken = icmp ne i32 %was.busy, 0
  br i1 %taken, label %refuse, label %bind
refuse:
  ret i32 $TW_BUSY
bind:
  %failed.at = getelementptr %Handle, ptr %handle, i64 0, i32 6
  store ptr null, ptr %failed.at
  %ports = getelementptr %Handle, ptr %handle, i64 0, i32 7, i64 $FIRST_PORT
  %has.inputs = call i1 @bind(ptr %ports, ptr %inputs, i64 0, i64 $INPUTS)
  %has.outputs = call i1 @bind(ptr %ports, ptr %outputs, i64 $INPUTS, i64 $PORTS)
  %bound = and i1 %has.inputs, %has.outputs
  br i1 %bound, label %run, label %leave
run:
  call void @start_threads(ptr %handle)
  %variant.at = getelementptr %Handle, ptr %handle, i64 0, i32 1
  %variant = load ptr, ptr %variant.at
  %v = load %Variant, ptr %variant
  %tw_run = extractvalue %Variant %v, 2
  %table = extractvalue %Variant %v, 6
  %steps = extractvalue %Variant %v, 7
  %bases = getelementptr %Handle, ptr %handle, i64 0, i32 7
  %arguments = getelementptr %Handle, ptr %handle, i64 0, i32 8
  %step = call i64 %tw_run(ptr %handle, ptr %table, i64 %steps, ptr %bases, ptr %arguments, i64 1, ptr null)
  %right = icmp eq i64 %step, 0
  br i1 %right, label %leave, label %blame
blame:
  %names = extractvalue %Variant %v, 8
  %position = sub i64 %step, 1
  %name.at = getelementptr ptr, ptr %names, i64 %position
  %name = load ptr, ptr %name.at
  store ptr %name, ptr %failed.at
  br label %leave
leave:
  %status = phi i32 [$TW_BAD_ARGUMENT, %bind], [0, %run], [$TW_INDEX_OUT_OF_RANGE, %blame]
  store atomic i32 0, ptr %busy release, align 4
  ret i32 %status
}

define void @${NAME}_destroy(ptr %handle) nounwind {
  call void @release(ptr %handle)
  ret void
}

define ptr @${NAME}_input(i32 %index) nounwind {
  %port = getelementptr %Port, ptr @ports, i32 %index
  %exists = icmp ult i32 %index, $INPUTS
  %result = select i1 %exists, ptr %port, ptr null
  ret ptr %result
}

define ptr @${NAME}_output(i32 %index) nounwind {
  %port = getelementptr %Port, ptr getelementptr (%Port, ptr @ports, i64 $INPUTS), i32 %index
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
  ret ptr %name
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

; Maps a variant's part of the file, stores its address at `result`, and checks it. Returns a status.
define internal i32 @map_weights(ptr %path, ptr %variant, ptr %result) nounwind {
entry:
  %v = load %Variant, ptr %variant
  %offset = extractvalue %Variant %v, 9
  %bytes = extractvalue %Variant %v, 10
  %expected = extractvalue %Variant %v, 11
  %file = call i32 (ptr, i32, ...) @open(ptr %path, i32 524288)  ; O_RDONLY | O_CLOEXEC
  %missing = icmp slt i32 %file, 0
  br i1 %missing, label %unreadable, label %measure
measure:
  %length = call i64 @lseek(i32 %file, i64 0, i32 2)  ; SEEK_END
  %whole = icmp eq i64 %length, $FILE_BYTES
  br i1 %whole, label %map, label %other.length
other.length:
  call i32 @close(i32 %file)
  br label %wrong
map:
  %weights = call ptr @mmap(ptr null, i64 %bytes, i32 1, i32 1, i32 %file, i64 %offset)  ; PROT_READ, MAP_SHARED
  call i32 @close(i32 %file)
  %refused = icmp eq ptr %weights, inttoptr (i64 -1 to ptr)
  br i1 %refused, label %unreadable, label %keep
keep:
  store ptr %weights, ptr %result
  br label %add
add:  ; `checksum` in interface.py.
  %at = phi i64 [0, %keep], [%at.next, %add]
  %sum = phi i64 [0, %keep], [%sum.next, %add]
  %word.at = getelementptr i8, ptr %weights, i64 %at
  %word = load i64, ptr %word.at
  %high = lshr i64 %word, 32
  %folded = xor i64 %word, %high
  %factor = or i64 %at, 1
  %term = mul i64 %folded, %factor
  %sum.next = add i64 %sum, %term
  %at.next = add i64 %at, 8
  %more = icmp ult i64 %at.next, %bytes
  br i1 %more, label %add, label %compare
compare:
  %same = icmp eq i64 %sum.next, %expected
  br i1 %same, label %right, label %wrong
right:
  ret i32 0
wrong:
  ret i32 $TW_WRONG_WEIGHTS
unreadable:
  ret i32 $TW_UNREADABLE_WEIGHTS
}

; One mapping holds the arena, the scratch memory, that of each thread, and the pool.
define internal i1 @map_memory(ptr %handle, ptr %variant, i64 %threads) nounwind {
entry:
  %v = load %Variant, ptr %variant
  %scratch.offset = extractvalue %Variant %v, 12
  %scratch.bytes = extractvalue %Variant %v, 13
  %stride = extractvalue %Variant %v, 14
  %threads.offset = add i64 %scratch.offset, %scratch.bytes
  %threads.bytes = mul i64 %threads, %stride
  %pool.offset = add i64 %threads.offset, %threads.bytes
  %pool.bytes = call i64 @pool_bytes(i64 %threads)
  %bytes = add i64 %pool.offset, %pool.bytes
  %arena = call ptr @mmap(ptr null, i64 %bytes, i32 3, i32 34, i32 -1, i64 0)  ; Read and write; private, anonymous
  %refused = icmp eq ptr %arena, inttoptr (i64 -1 to ptr)
  br i1 %refused, label %failed, label %divide
failed:
  ret i1 false
divide:
  call i32 @madvise(ptr %arena, i64 %bytes, i32 14)  ; MADV_HUGEPAGE
  %scratch = getelementptr i8, ptr %arena, i64 %scratch.offset
  %thread.scratch = getelementptr i8, ptr %arena, i64 %threads.offset
  %pool = getelementptr i8, ptr %arena, i64 %pool.offset
  %parallel_for = extractvalue %Variant %v, 3
  %scratch.at = getelementptr %Handle, ptr %handle, i64 0, i32 0, i32 1
  %thread.scratch.at = getelementptr %Handle, ptr %handle, i64 0, i32 0, i32 2
  %stride.at = getelementptr %Handle, ptr %handle, i64 0, i32 0, i32 3
  %pool.at = getelementptr %Handle, ptr %handle, i64 0, i32 0, i32 4
  %threads.at = getelementptr %Handle, ptr %handle, i64 0, i32 2
  %bytes.at = getelementptr %Handle, ptr %handle, i64 0, i32 3
  %arena.at = getelementptr %Handle, ptr %handle, i64 0, i32 7, i64 $ARENA
  %several = icmp ugt i64 %threads, 1
  %pool.or.none = select i1 %several, ptr %pool, ptr null
  store ptr %parallel_for, ptr %handle
  store ptr %scratch, ptr %scratch.at
  store ptr %thread.scratch, ptr %thread.scratch.at
  store i64 %stride, ptr %stride.at
  store ptr %pool.or.none, ptr %pool.at
  store i64 %threads, ptr %threads.at
  store i64 %bytes, ptr %bytes.at
  store ptr %arena, ptr %arena.at
  ret i1 true
}

define internal i64 @pool_bytes(i64 %threads) nounwind {
  %slots = mul i64 %threads, $POOL_BYTES_PER_THREAD
  %bytes = add i64 %slots, $POOL_BYTES
  ret i64 %bytes
}

; Starts the workers, unless this process has them. A forked child has the pool's memory, but not its threads.
define internal void @start_threads(ptr %handle) nounwind {
entry:
  %pool.at = getelementptr %Handle, ptr %handle, i64 0, i32 0, i32 4
  %pool = load ptr, ptr %pool.at
  %alone = icmp eq ptr %pool, null
  br i1 %alone, label %done, label %ask
ask:
  %owner.at = getelementptr %Handle, ptr %handle, i64 0, i32 4
  %owner = load i32, ptr %owner.at
  %process = call i32 @getpid()
  %started = icmp eq i32 %owner, %process
  br i1 %started, label %done, label %start
start:
  store i32 %process, ptr %owner.at
  %threads.at = getelementptr %Handle, ptr %handle, i64 0, i32 2
  %threads = load i64, ptr %threads.at
  %bytes = call i64 @pool_bytes(i64 %threads)
  call ptr @memset(ptr %pool, i32 0, i64 %bytes)
  %variant.at = getelementptr %Handle, ptr %handle, i64 0, i32 1
  %variant = load ptr, ptr %variant.at
  %start.at = getelementptr %Variant, ptr %variant, i64 0, i32 4
  %tw_pool_start = load ptr, ptr %start.at
  call void %tw_pool_start(ptr %pool, i64 %threads)
  br label %done
done:
  ret void
}

; Frees whatever part of a handle exists.
define internal void @release(ptr %handle) nounwind {
entry:
  %none = icmp eq ptr %handle, null
  br i1 %none, label %done, label %ask
ask:
  %variant.at = getelementptr %Handle, ptr %handle, i64 0, i32 1
  %variant = load ptr, ptr %variant.at
  %v = load %Variant, ptr %variant
  %owner.at = getelementptr %Handle, ptr %handle, i64 0, i32 4
  %owner = load i32, ptr %owner.at
  %process = call i32 @getpid()
  %started = icmp eq i32 %owner, %process
  br i1 %started, label %stop, label %unmap
stop:
  %pool.at = getelementptr %Handle, ptr %handle, i64 0, i32 0, i32 4
  %pool = load ptr, ptr %pool.at
  %tw_pool_stop = extractvalue %Variant %v, 5
  call void %tw_pool_stop(ptr %pool)
  br label %unmap
unmap:
  %bytes.at = getelementptr %Handle, ptr %handle, i64 0, i32 3
  %bytes = load i64, ptr %bytes.at
  %arena.at = getelementptr %Handle, ptr %handle, i64 0, i32 7, i64 $ARENA
  call void @unmap(ptr %arena.at, i64 %bytes)
  %weight.bytes = extractvalue %Variant %v, 10
  %weights.at = getelementptr %Handle, ptr %handle, i64 0, i32 7, i64 $WEIGHTS
  call void @unmap(ptr %weights.at, i64 %weight.bytes)
  call void @free(ptr %handle)
  br label %done
done:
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

; Copies the caller's pointers for the ports from `first` up to `end`. False if one cannot be used.
define internal i1 @bind(ptr %bases, ptr %given, i64 %first, i64 %end) nounwind {
entry:
  %no.list = icmp eq ptr %given, null
  br label %next
next:
  %n = phi i64 [%first, %entry], [%n.next, %keep], [%n.next, %earlier]
  %more = icmp ult i64 %n, %end
  br i1 %more, label %list, label %good
list:
  br i1 %no.list, label %bad, label %keep
keep:
  %position = sub i64 %n, %first
  %given.at = getelementptr ptr, ptr %given, i64 %position
  %start = load i64, ptr %given.at
  %base.at = getelementptr ptr, ptr %bases, i64 %n
  store i64 %start, ptr %base.at
  %bytes.at = getelementptr %Port, ptr @ports, i64 %n, i32 4
  %bytes = load i64, ptr %bytes.at
  %stop = add i64 %start, %bytes
  %n.next = add i64 %n, 1
  %empty = icmp eq i64 %bytes, 0
  br i1 %empty, label %next, label %check
check:
  %element.at = getelementptr %Port, ptr @ports, i64 %n, i32 5
  %element = load i64, ptr %element.at
  %rest = urem i64 %start, %element
  %misaligned = icmp ne i64 %rest, 0
  %null = icmp eq i64 %start, 0
  %unusable = or i1 %misaligned, %null
  %is.output = icmp uge i64 %n, $INPUTS
  %rivals = select i1 %is.output, i64 %n, i64 0  ; Inputs may overlap each other.
  br i1 %unusable, label %bad, label %earlier
earlier:
  %m = phi i64 [0, %check], [%m.next, %compare]
  %another = icmp ult i64 %m, %rivals
  br i1 %another, label %compare, label %next
compare:
  %other.at = getelementptr ptr, ptr %bases, i64 %m
  %other = load i64, ptr %other.at
  %other.bytes.at = getelementptr %Port, ptr @ports, i64 %m, i32 4
  %other.bytes = load i64, ptr %other.bytes.at
  %other.stop = add i64 %other, %other.bytes
  %from = call i64 @llvm.umax.i64(i64 %start, i64 %other)
  %to = call i64 @llvm.umin.i64(i64 %stop, i64 %other.stop)
  %overlap = icmp ult i64 %from, %to
  %m.next = add i64 %m, 1
  br i1 %overlap, label %bad, label %earlier
good:
  ret i1 true
bad:
  ret i1 false
}

@read.only = private constant [3 x i8] c"re\00"
@two.numbers = private constant [8 x i8] c"%ld %ld\00"
@cgroup2 = private constant [23 x i8] c"/sys/fs/cgroup/cpu.max\00"
@cgroup1.quota = private constant [36 x i8] c"/sys/fs/cgroup/cpu/cpu.cfs_quota_us\00"
@cgroup1.period = private constant [37 x i8] c"/sys/fs/cgroup/cpu/cpu.cfs_period_us\00"

; For 0, the cores that the affinity mask and the container's CPU quota leave to this process.
define internal i64 @count_threads(i32 %asked) nounwind {
entry:
  %mask = alloca [128 x i64]
  %numbers = alloca [3 x i64]
  %default = icmp eq i32 %asked, 0
  br i1 %default, label %affinity, label %given
given:
  %wide = zext i32 %asked to i64
  ret i64 %wide
affinity:
  call ptr @memset(ptr %mask, i32 0, i64 1024)
  call i32 @sched_getaffinity(i32 0, i64 1024, ptr %mask)
  br label %count
count:
  %n = phi i64 [0, %affinity], [%n.next, %count]
  %sum = phi i64 [0, %affinity], [%cores, %count]
  %word.at = getelementptr i64, ptr %mask, i64 %n
  %word = load i64, ptr %word.at
  %bits = call i64 @llvm.ctpop.i64(i64 %word)
  %cores = add i64 %sum, %bits
  %n.next = add i64 %n, 1
  %more = icmp ult i64 %n.next, 128
  br i1 %more, label %count, label %quota
quota:  ; Without a limit it is "max" or -1, and so ends as 0 or less.
  store [3 x i64] [i64 0, i64 1, i64 0], ptr %numbers
  %period.at = getelementptr i64, ptr %numbers, i64 1
  call void @read_numbers(ptr @cgroup1.quota, ptr %numbers)
  call void @read_numbers(ptr @cgroup1.period, ptr %period.at)
  call void @read_numbers(ptr @cgroup2, ptr %numbers)
  %microseconds = load i64, ptr %numbers
  %read.period = load i64, ptr %period.at
  %period = call i64 @llvm.umax.i64(i64 %read.period, i64 1)
  %less = sub i64 %microseconds, 1
  %whole = sdiv i64 %less, %period
  %allowed = add i64 %whole, 1
  %limited = icmp sgt i64 %microseconds, 0
  %limit = select i1 %limited, i64 %allowed, i64 $MAX_THREADS
  %usable = call i64 @llvm.umin.i64(i64 %cores, i64 %limit)
  %threads = call i64 @llvm.umax.i64(i64 %usable, i64 1)
  ret i64 %threads
}

; Stores up to two numbers from the start of a file, if it exists.
define internal void @read_numbers(ptr %path, ptr %first) nounwind {
entry:
  %file = call ptr @fopen(ptr %path, ptr @read.only)
  %missing = icmp eq ptr %file, null
  br i1 %missing, label %done, label %read
read:
  %second = getelementptr i64, ptr %first, i64 1
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @two.numbers, ptr %first, ptr %second)
  call i32 @fclose(ptr %file)
  br label %done
done:
  ret void
}
