; The driver for device.ll that calls NVIDIA's. It finds that at run time, so linking needs no CUDA toolkit.
;
; Each context has a stream of its own in the first GPU's primary context, which is current only during a call.
; A name such as $$cuInit stands for the position of that function in @cuda.names.

%Cuda = type { ptr, ptr, i32, ptr, [$CUDA_FUNCTIONS x ptr] }  ; context, stream, device, the latest %Loaded, functions
%Loaded = type { ptr, ptr, ptr, ptr, i32 }  ; function, module, code, the one before, the shared bytes that it may have

declare ptr @dlopen(ptr, i32)
declare ptr @dlsym(ptr, ptr)

@driver = private constant %Driver {
  ptr @cuda.open, ptr @cuda.close, ptr @cuda.load, ptr @cuda.allocate,
  ptr @cuda.free, ptr @cuda.copy, ptr @cuda.launch, ptr @cuda.wait
}
@cuda.library = private constant [13 x i8] c"libcuda.so.1\00"
@cuda.failed = private constant [16 x i8] c"the GPU failed.\00"

define internal ptr @cuda.function(ptr %self, i64 %position) nounwind {
  %function.at = getelementptr %Cuda, ptr %self, i64 0, i32 4, i64 %position
  %function = load ptr, ptr %function.at
  ret ptr %function
}

; Makes the context current, and returns the stream.
define internal ptr @cuda.enter(ptr %self) nounwind {
  %context = load ptr, ptr %self
  %push = call ptr @cuda.function(ptr %self, i64 $cuCtxPushCurrent_v2)
  call i32 %push(ptr %context)
  %stream.at = getelementptr %Cuda, ptr %self, i64 0, i32 1
  %stream = load ptr, ptr %stream.at
  ret ptr %stream
}

; Returns the name of the status, or null for success.
define internal ptr @cuda.leave(ptr %self, i32 %status) nounwind {
entry:
  %cell = alloca ptr
  %pop = call ptr @cuda.function(ptr %self, i64 $cuCtxPopCurrent_v2)
  call i32 %pop(ptr %cell)
  switch i32 %status, label %failed [i32 0, label %fine]
fine:
  ret ptr null
failed:
  %name.of = call ptr @cuda.function(ptr %self, i64 $cuGetErrorName)
  %asked = call i32 %name.of(i32 %status, ptr %cell)
  %name = load ptr, ptr %cell
  %known = icmp eq i32 %asked, 0
  %message = select i1 %known, ptr %name, ptr @cuda.failed
  ret ptr %message
}

define internal ptr @cuda.open(ptr %result) nounwind {
entry:
  %size = ptrtoint ptr getelementptr (%Cuda, ptr null, i64 1) to i64
  %self = call ptr @calloc(i64 1, i64 %size)
  %library = call ptr @dlopen(ptr @cuda.library, i32 2)  ; RTLD_NOW
  %no.self = icmp eq ptr %self, null
  %no.library = icmp eq ptr %library, null
  %lacks = or i1 %no.self, %no.library
  br i1 %lacks, label %failed, label %find
find:
  %n = phi i64 [0, %entry], [%n.next, %found]
  %name.at = getelementptr ptr, ptr @cuda.names, i64 %n
  %name = load ptr, ptr %name.at
  %function = call ptr @dlsym(ptr %library, ptr %name)
  %function.at = getelementptr %Cuda, ptr %self, i64 0, i32 4, i64 %n
  store ptr %function, ptr %function.at
  %missing = icmp eq ptr %function, null
  br i1 %missing, label %failed, label %found
found:
  %n.next = add i64 %n, 1
  %more = icmp ult i64 %n.next, $CUDA_FUNCTIONS
  br i1 %more, label %find, label %start
start:
  %init = call ptr @cuda.function(ptr %self, i64 $cuInit)
  %started = call i32 %init(i32 0)
  switch i32 %started, label %failed [i32 0, label %choose]
choose:
  %device.at = getelementptr %Cuda, ptr %self, i64 0, i32 2
  %get = call ptr @cuda.function(ptr %self, i64 $cuDeviceGet)
  %got = call i32 %get(ptr %device.at, i32 0)
  switch i32 %got, label %failed [i32 0, label %hold]
hold:
  %device = load i32, ptr %device.at
  %retain = call ptr @cuda.function(ptr %self, i64 $cuDevicePrimaryCtxRetain)
  %retained = call i32 %retain(ptr %self, i32 %device)
  switch i32 %retained, label %failed [i32 0, label %queue]
queue:
  store ptr %self, ptr %result
  call ptr @cuda.enter(ptr %self)
  %stream.at = getelementptr %Cuda, ptr %self, i64 0, i32 1
  %create = call ptr @cuda.function(ptr %self, i64 $cuStreamCreate)
  %created = call i32 %create(ptr %stream.at, i32 0)  ; It follows the default stream, which may have written the inputs.
  %error = call ptr @cuda.leave(ptr %self, i32 %created)
  ret ptr %error
failed:
  call void @free(ptr %self)
  ret ptr @cuda.failed
}

define internal void @cuda.close(ptr %self) nounwind {
entry:
  %stream = call ptr @cuda.enter(ptr %self)
  %latest.at = getelementptr %Cuda, ptr %self, i64 0, i32 3
  %latest = load ptr, ptr %latest.at
  br label %next
next:
  %loaded = phi ptr [%latest, %entry], [%before, %forget]
  %none = icmp eq ptr %loaded, null
  br i1 %none, label %unloaded, label %one
one:
  %l = load %Loaded, ptr %loaded
  %module = extractvalue %Loaded %l, 1
  %code = extractvalue %Loaded %l, 2
  %before = extractvalue %Loaded %l, 3
  %is.shared = call i1 @cuda.has_code(ptr %before, ptr %code)
  %no.module = icmp eq ptr %module, null
  %spared = or i1 %is.shared, %no.module
  br i1 %spared, label %forget, label %unload
unload:
  %unload.module = call ptr @cuda.function(ptr %self, i64 $cuModuleUnload)
  call i32 %unload.module(ptr %module)
  br label %forget
forget:
  call void @free(ptr %loaded)
  br label %next
unloaded:
  %destroy = call ptr @cuda.function(ptr %self, i64 $cuStreamDestroy_v2)
  call i32 %destroy(ptr %stream)
  call ptr @cuda.leave(ptr %self, i32 0)
  %device.at = getelementptr %Cuda, ptr %self, i64 0, i32 2
  %device = load i32, ptr %device.at
  %release = call ptr @cuda.function(ptr %self, i64 $cuDevicePrimaryCtxRelease_v2)
  call i32 %release(i32 %device)
  call void @free(ptr %self)
  ret void
}

define internal i1 @cuda.has_code(ptr %loaded, ptr %code) nounwind {
entry:
  %none = icmp eq ptr %loaded, null
  br i1 %none, label %no, label %compare
no:
  ret i1 false
compare:
  %own.at = getelementptr %Loaded, ptr %loaded, i64 0, i32 2
  %own = load ptr, ptr %own.at
  %same = icmp eq ptr %own, %code
  ret i1 %same
}

; The entries of a kernel come in a row, and share its module.
define internal ptr @cuda.load(ptr %self, ptr %code, i64 %bytes, ptr %name, ptr %result) nounwind {
entry:
  %size = ptrtoint ptr getelementptr (%Loaded, ptr null, i64 1) to i64
  %loaded = call ptr @calloc(i64 1, i64 %size)
  %no.memory = icmp eq ptr %loaded, null
  br i1 %no.memory, label %failed, label %link
failed:
  ret ptr @cuda.failed
link:
  %latest.at = getelementptr %Cuda, ptr %self, i64 0, i32 3
  %before = load ptr, ptr %latest.at
  %with.code = insertvalue %Loaded zeroinitializer, ptr %code, 2
  %linked = insertvalue %Loaded %with.code, ptr %before, 3
  store %Loaded %linked, ptr %loaded
  store ptr %loaded, ptr %latest.at
  store ptr %loaded, ptr %result
  call ptr @cuda.enter(ptr %self)
  %module.at = getelementptr %Loaded, ptr %loaded, i64 0, i32 1
  %is.shared = call i1 @cuda.has_code(ptr %before, ptr %code)
  br i1 %is.shared, label %share, label %compile
share:
  %theirs.at = getelementptr %Loaded, ptr %before, i64 0, i32 1
  %theirs = load ptr, ptr %theirs.at
  store ptr %theirs, ptr %module.at
  br label %find
compile:
  %load = call ptr @cuda.function(ptr %self, i64 $cuModuleLoadData)
  %compiled = call i32 %load(ptr %module.at, ptr %code)
  switch i32 %compiled, label %done [i32 0, label %find]
find:
  %module = load ptr, ptr %module.at
  %get = call ptr @cuda.function(ptr %self, i64 $cuModuleGetFunction)
  %found = call i32 %get(ptr %loaded, ptr %module, ptr %name)
  br label %done
done:
  %status = phi i32 [%compiled, %compile], [%found, %find]
  %error = call ptr @cuda.leave(ptr %self, i32 %status)
  ret ptr %error
}

define internal i64 @cuda.allocate(ptr %self, i64 %bytes, i32 %zeroed) nounwind {
entry:
  %cell = alloca i64
  %stream = call ptr @cuda.enter(ptr %self)
  %allocate = call ptr @cuda.function(ptr %self, i64 $cuMemAlloc_v2)
  %status = call i32 %allocate(ptr %cell, i64 %bytes)
  switch i32 %status, label %done [i32 0, label %allocated]
allocated:
  %address = load i64, ptr %cell
  switch i32 %zeroed, label %clear [i32 0, label %done]
clear:  ; If this fails, so does the next call that waits.
  %set = call ptr @cuda.function(ptr %self, i64 $cuMemsetD8Async)
  call i32 %set(i64 %address, i8 zeroext 0, i64 %bytes, ptr %stream)
  br label %done
done:
  %result = phi i64 [0, %entry], [%address, %allocated], [%address, %clear]
  call ptr @cuda.leave(ptr %self, i32 0)
  ret i64 %result
}

define internal void @cuda.free(ptr %self, i64 %address) nounwind {
  call ptr @cuda.wait(ptr %self)
  call ptr @cuda.enter(ptr %self)
  %free = call ptr @cuda.function(ptr %self, i64 $cuMemFree_v2)
  call i32 %free(i64 %address)
  call ptr @cuda.leave(ptr %self, i32 0)
  ret void
}

; Addressing is unified, so the driver tells from each pointer whose memory it is.
define internal ptr @cuda.copy(ptr %self, i64 %target, i64 %source, i64 %bytes) nounwind {
  %stream = call ptr @cuda.enter(ptr %self)
  %copy = call ptr @cuda.function(ptr %self, i64 $cuMemcpyAsync)
  %status = call i32 %copy(i64 %target, i64 %source, i64 %bytes, ptr %stream)
  %refusal = call ptr @cuda.leave(ptr %self, i32 %status)
  %fault = call ptr @cuda.wait(ptr %self)
  %queued = icmp eq i32 %status, 0
  %error = select i1 %queued, ptr %fault, ptr %refusal
  ret ptr %error
}

define internal ptr @cuda.launch(ptr %self, ptr %loaded, ptr %arguments, i64 %count) nounwind {
entry:
  %table = alloca ptr, i64 %count
  %stream = call ptr @cuda.enter(ptr %self)
  %function = load ptr, ptr %loaded
  %wide = load <7 x i64>, ptr %arguments, align 8
  %geometry = trunc <7 x i64> %wide to <7 x i32>
  %blocks.x = extractelement <7 x i32> %geometry, i64 0
  %blocks.y = extractelement <7 x i32> %geometry, i64 1
  %blocks.z = extractelement <7 x i32> %geometry, i64 2
  %threads.x = extractelement <7 x i32> %geometry, i64 3
  %threads.y = extractelement <7 x i32> %geometry, i64 4
  %threads.z = extractelement <7 x i32> %geometry, i64 5
  %shared = extractelement <7 x i32> %geometry, i64 6
  %allowed.at = getelementptr %Loaded, ptr %loaded, i64 0, i32 4
  %allowed = load i32, ptr %allowed.at
  %is.new = icmp ugt i32 %shared, %allowed
  br i1 %is.new, label %allow, label %point
allow:  ; If this fails, so does the launch.
  %set = call ptr @cuda.function(ptr %self, i64 $cuFuncSetAttribute)
  call i32 %set(ptr %function, i32 8, i32 %shared)  ; CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
  store i32 %shared, ptr %allowed.at
  br label %point
point:
  %n = phi i64 [0, %entry], [0, %allow], [%n.next, %point]
  %argument = getelementptr i64, ptr %arguments, i64 %n
  %slot = getelementptr ptr, ptr %table, i64 %n
  store ptr %argument, ptr %slot
  %n.next = add i64 %n, 1
  %more = icmp ult i64 %n.next, %count
  br i1 %more, label %point, label %go
go:
  %parameters = getelementptr ptr, ptr %table, i64 7
  %launch = call ptr @cuda.function(ptr %self, i64 $cuLaunchKernel)
  %status = call i32 %launch(
    ptr %function, i32 %blocks.x, i32 %blocks.y, i32 %blocks.z, i32 %threads.x, i32 %threads.y, i32 %threads.z,
    i32 %shared, ptr %stream, ptr %parameters, ptr null)
  %error = call ptr @cuda.leave(ptr %self, i32 %status)
  ret ptr %error
}

define internal ptr @cuda.wait(ptr %self) nounwind {
  %stream = call ptr @cuda.enter(ptr %self)
  %wait = call ptr @cuda.function(ptr %self, i64 $cuStreamSynchronize)
  %status = call i32 %wait(ptr %stream)
  %error = call ptr @cuda.leave(ptr %self, i32 %status)
  ret ptr %error
}
