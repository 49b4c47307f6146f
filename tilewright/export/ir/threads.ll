; A context's threads: how many, and when they start and end.

declare i32 @getpid()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare ptr @fopen(ptr, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @fclose(ptr)
declare i64 @llvm.ctpop.i64(i64)

; False if there is no memory for it.
define internal i1 @make_pool(ptr %handle, ptr %variant, i64 %threads) nounwind {
entry:
  %parallel_for.at = getelementptr %Variant, ptr %variant, i64 0, i32 3
  %parallel_for = load ptr, ptr %parallel_for.at
  %threads.at = getelementptr i64, ptr %handle, i64 $THREADS
  store ptr %parallel_for, ptr %handle
  store i64 %threads, ptr %threads.at
  %several = icmp ugt i64 %threads, 1
  br i1 %several, label %map, label %alone
alone:
  ret i1 true
map:
  %bytes = call i64 @pool_bytes(i64 %threads)
  %mapped = call ptr @mmap(ptr null, i64 %bytes, i32 3, i32 34, i32 -1, i64 0)  ; Read and write; private, anonymous
  %fits = icmp ne ptr %mapped, inttoptr (i64 -1 to ptr)
  %pool = select i1 %fits, ptr %mapped, ptr null
  %pool.at = getelementptr i64, ptr %handle, i64 $POOL
  store ptr %pool, ptr %pool.at
  ret i1 %fits
}

define internal i64 @pool_bytes(i64 %threads) nounwind {
  %slots = mul i64 %threads, $POOL_BYTES_PER_THREAD
  %bytes = add i64 %slots, $POOL_BYTES
  ret i64 %bytes
}

; Starts the workers, unless this process has them. A forked child has the pool's memory, but not its threads.
define internal void @start_threads(ptr %handle) nounwind {
entry:
  %pool.at = getelementptr i64, ptr %handle, i64 $POOL
  %pool = load ptr, ptr %pool.at
  %alone = icmp eq ptr %pool, null
  br i1 %alone, label %done, label %ask
ask:
  %owner.at = getelementptr %Handle, ptr %handle, i64 0, i32 3
  %owner = load i32, ptr %owner.at
  %process = call i32 @getpid()
  %started = icmp eq i32 %owner, %process
  br i1 %started, label %done, label %start
start:
  store i32 %process, ptr %owner.at
  %threads.at = getelementptr i64, ptr %handle, i64 $THREADS
  %threads = load i64, ptr %threads.at
  %bytes = call i64 @pool_bytes(i64 %threads)
  call ptr @memset(ptr %pool, i32 0, i64 %bytes)
  %variant = call ptr @variant(ptr %handle)
  %start.at = getelementptr %Variant, ptr %variant, i64 0, i32 4
  %tw_pool_start = load ptr, ptr %start.at
  call void %tw_pool_start(ptr %pool, i64 %threads)
  br label %done
done:
  ret void
}

define internal void @end_pool(ptr %handle) nounwind {
entry:
  %pool.at = getelementptr i64, ptr %handle, i64 $POOL
  %owner.at = getelementptr %Handle, ptr %handle, i64 0, i32 3
  %owner = load i32, ptr %owner.at
  %process = call i32 @getpid()
  %started = icmp eq i32 %owner, %process
  br i1 %started, label %stop, label %unmap
stop:
  %pool = load ptr, ptr %pool.at
  %variant = call ptr @variant(ptr %handle)
  %stop.at = getelementptr %Variant, ptr %variant, i64 0, i32 5
  %tw_pool_stop = load ptr, ptr %stop.at
  call void %tw_pool_stop(ptr %pool)
  br label %unmap
unmap:
  %threads.at = getelementptr i64, ptr %handle, i64 $THREADS
  %threads = load i64, ptr %threads.at
  %bytes = call i64 @pool_bytes(i64 %threads)
  call void @unmap(ptr %pool.at, i64 %bytes)
  ret void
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
