; The driver for device.ll that talks over two pipes to the simulator. runtime/npu/server.py describes the messages.
;
; The device's memory is this process's own, and the child asks for the parts that a program uses.

; The pipes to the child and from it, its id, the id of its parent, the programs so far, and its latest message.
%Npu = type { i32, i32, i32, i32, i64, [$NPU_MAX_MESSAGE_BYTES x i8] }

declare ptr @getenv(ptr)
declare i32 @pipe2(ptr, i32)
declare i32 @posix_spawn_file_actions_init(ptr)
declare i32 @posix_spawn_file_actions_adddup2(ptr, i32, i32)
declare i32 @posix_spawn_file_actions_destroy(ptr)
declare i32 @posix_spawnp(ptr, ptr, ptr, ptr, ptr, ptr)
declare i32 @waitpid(i32, ptr, i32)
declare i64 @read(i32, ptr, i64)
declare i64 @write(i32, ptr, i64)
declare ptr @__errno_location()
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @sigtimedwait(ptr, ptr, ptr)
declare i32 @posix_memalign(ptr, i64, i64)
declare ptr @memmove(ptr, ptr, i64)
@environ = external global ptr

@driver = internal global %Driver {
  ptr @npu.open, ptr @npu.close, ptr @npu.load, ptr @npu.allocate,
  ptr @npu.free, ptr @npu.copy, ptr @npu.launch, ptr @npu.wait
}
@npu.variable = private constant [18 x i8] c"TILEWRIGHT_PYTHON\00"
@npu.gone = private constant [35 x i8] c"the simulator's process has ended.\00"
@npu.forked = private constant [45 x i8] c"the simulator belongs to the parent process.\00"
@npu.sigpipe = private constant { i64, [15 x i64] } { i64 4096, [15 x i64] zeroinitializer }
@npu.no.time = private constant [2 x i64] zeroinitializer

define ptr @${NAME}_driver() nounwind {
  ret ptr @driver
}

; Calls `read` or `write` until all bytes have passed. False if the other end is closed.
define internal i1 @npu.transfer(ptr %function, i32 %pipe, ptr %data, i64 %bytes) nounwind {
entry:
  br label %test
test:
  %done = phi i64 [0, %entry], [%done.next, %passed], [%done, %stopped]
  %left = sub i64 %bytes, %done
  %more = icmp sgt i64 %left, 0
  br i1 %more, label %pass, label %finished
pass:
  %at = getelementptr i8, ptr %data, i64 %done
  %count = call i64 %function(i32 %pipe, ptr %at, i64 %left)
  %some = icmp sgt i64 %count, 0
  br i1 %some, label %passed, label %stopped
passed:
  %done.next = add i64 %done, %count
  br label %test
stopped:
  %errno.at = call ptr @__errno_location()
  %errno = load i32, ptr %errno.at
  %is.error = icmp slt i64 %count, 0
  %is.signal = icmp eq i32 %errno, 4  ; EINTR
  %again = and i1 %is.error, %is.signal
  br i1 %again, label %test, label %failed
finished:
  ret i1 true
failed:
  ret i1 false
}

; If the child has ended, the next read says so. The SIGPIPE that the write has raised must not end the program.
define internal void @npu.send(ptr %self, ptr %data, i64 %bytes) nounwind {
entry:
  %mask = alloca [16 x i64]
  %pipe = load i32, ptr %self
  call i32 @pthread_sigmask(i32 0, ptr @npu.sigpipe, ptr %mask)  ; SIG_BLOCK
  %sent = call i1 @npu.transfer(ptr @write, i32 %pipe, ptr %data, i64 %bytes)
  br i1 %sent, label %done, label %broken
broken:
  call i32 @sigtimedwait(ptr @npu.sigpipe, ptr null, ptr @npu.no.time)
  br label %done
done:
  call i32 @pthread_sigmask(i32 2, ptr %mask, ptr null)  ; SIG_SETMASK
  ret void
}

define internal void @npu.tell(ptr %self, i64 %kind, i64 %first, i64 %second) nounwind {
  %header = alloca [3 x i64]
  %one = insertvalue [3 x i64] zeroinitializer, i64 %kind, 0
  %two = insertvalue [3 x i64] %one, i64 %first, 1
  %three = insertvalue [3 x i64] %two, i64 %second, 2
  store [3 x i64] %three, ptr %header
  call void @npu.send(ptr %self, ptr %header, i64 24)
  ret void
}

; Serves the child until it has done, and adds its cycles to `counter`, unless that is null.
define internal ptr @npu.listen(ptr %self, ptr %counter) nounwind {
entry:
  %header = alloca [3 x i64]
  %pipe.at = getelementptr %Npu, ptr %self, i64 0, i32 1
  %pipe = load i32, ptr %pipe.at
  %message = getelementptr %Npu, ptr %self, i64 0, i32 5
  br label %next
next:
  %heard = call i1 @npu.transfer(ptr @read, i32 %pipe, ptr %header, i64 24)
  br i1 %heard, label %act, label %gone
act:
  %fields = load [3 x i64], ptr %header
  %kind = extractvalue [3 x i64] %fields, 0
  %first = extractvalue [3 x i64] %fields, 1
  %bytes = extractvalue [3 x i64] %fields, 2
  %address = inttoptr i64 %first to ptr
  switch i64 %kind, label %gone [
    i64 $NPU_READ, label %reading  i64 $NPU_WRITE, label %writing  i64 $NPU_DONE, label %done  i64 $NPU_FAILED, label %failed
  ]
reading:
  call void @npu.send(ptr %self, ptr %address, i64 %bytes)
  br label %next
writing:
  %written = call i1 @npu.transfer(ptr @read, i32 %pipe, ptr %address, i64 %bytes)
  br i1 %written, label %next, label %gone
done:
  %unwanted = icmp eq ptr %counter, null
  br i1 %unwanted, label %fine, label %count
count:
  %before = load i64, ptr %counter
  %after = add i64 %before, %first
  store i64 %after, ptr %counter
  br label %fine
fine:
  ret ptr null
failed:
  %told = call i1 @npu.transfer(ptr @read, i32 %pipe, ptr %message, i64 %bytes)
  %why = select i1 %told, ptr %message, ptr @npu.gone
  ret ptr %why
gone:
  ret ptr @npu.gone
}

define internal i1 @npu.is_ours(ptr %self) nounwind {
  %parent.at = getelementptr %Npu, ptr %self, i64 0, i32 3
  %parent = load i32, ptr %parent.at
  %us = call i32 @getpid()
  %same = icmp eq i32 %parent, %us
  ret i1 %same
}

define internal ptr @npu.open(ptr %result) nounwind {
entry:
  %ends = alloca [4 x i32]  ; The child's input, our output, our input, and its output.
  %actions = alloca [32 x i64]
  %command = alloca [5 x ptr]
  %child.at = alloca i32
  store [4 x i32] [i32 -1, i32 -1, i32 -1, i32 -1], ptr %ends
  %second = getelementptr i32, ptr %ends, i64 2
  %one = call i32 @pipe2(ptr %ends, i32 524288)  ; O_CLOEXEC
  %other = call i32 @pipe2(ptr %second, i32 524288)
  %e = load [4 x i32], ptr %ends
  %its.input = extractvalue [4 x i32] %e, 0
  %our.output = extractvalue [4 x i32] %e, 1
  %our.input = extractvalue [4 x i32] %e, 2
  %its.output = extractvalue [4 x i32] %e, 3
  %size = ptrtoint ptr getelementptr (%Npu, ptr null, i64 1) to i64
  %self = call ptr @calloc(i64 1, i64 %size)
  %no.self = icmp eq ptr %self, null
  %statuses = or i32 %one, %other
  %no.pipes = icmp ne i32 %statuses, 0
  %lacks = or i1 %no.self, %no.pipes
  br i1 %lacks, label %started, label %spawn
spawn:
  %chosen = call ptr @getenv(ptr @npu.variable)
  %unset = icmp eq ptr %chosen, null
  %python = select i1 %unset, ptr @npu.python, ptr %chosen
  store [5 x ptr] zeroinitializer, ptr %command
  store ptr %python, ptr %command
  %arguments = load [3 x ptr], ptr @npu.arguments
  %arguments.at = getelementptr ptr, ptr %command, i64 1
  store [3 x ptr] %arguments, ptr %arguments.at
  call i32 @posix_spawn_file_actions_init(ptr %actions)
  call i32 @posix_spawn_file_actions_adddup2(ptr %actions, i32 %its.input, i32 0)
  call i32 @posix_spawn_file_actions_adddup2(ptr %actions, i32 %its.output, i32 1)
  %environment = load ptr, ptr @environ
  %spawned = call i32 @posix_spawnp(ptr %child.at, ptr %python, ptr %actions, ptr null, ptr %command, ptr %environment)
  call i32 @posix_spawn_file_actions_destroy(ptr %actions)
  br label %started
started:
  %status = phi i32 [-1, %entry], [%spawned, %spawn]
  call i32 @close(i32 %its.input)
  call i32 @close(i32 %its.output)
  switch i32 %status, label %failed [i32 0, label %greet]
failed:
  call i32 @close(i32 %our.output)
  call i32 @close(i32 %our.input)
  call void @free(ptr %self)
  ret ptr @npu.gone
greet:
  %child = load i32, ptr %child.at
  %us = call i32 @getpid()
  %with.output = insertvalue [4 x i32] zeroinitializer, i32 %our.output, 0
  %with.input = insertvalue [4 x i32] %with.output, i32 %our.input, 1
  %with.child = insertvalue [4 x i32] %with.input, i32 %child, 2
  %with.parent = insertvalue [4 x i32] %with.child, i32 %us, 3
  store [4 x i32] %with.parent, ptr %self
  store ptr %self, ptr %result
  %error = call ptr @npu.listen(ptr %self, ptr null)
  ret ptr %error
}

; A forked process may hold the pipes too, so closing them would not end the child.
define internal void @npu.close(ptr %self) nounwind {
entry:
  %fields = load [4 x i32], ptr %self
  %output = extractvalue [4 x i32] %fields, 0
  %input = extractvalue [4 x i32] %fields, 1
  %child = extractvalue [4 x i32] %fields, 2
  %ours = call i1 @npu.is_ours(ptr %self)
  br i1 %ours, label %end, label %done
end:
  call void @npu.tell(ptr %self, i64 $NPU_QUIT, i64 0, i64 0)
  call i32 @waitpid(i32 %child, ptr null, i32 0)
  br label %done
done:
  call i32 @close(i32 %output)
  call i32 @close(i32 %input)
  call void @free(ptr %self)
  ret void
}

; A program is known by its number.
define internal ptr @npu.load(ptr %self, ptr %code, i64 %bytes, ptr %name, ptr %result) nounwind {
  %count.at = getelementptr %Npu, ptr %self, i64 0, i32 4
  %count = load i64, ptr %count.at
  %more = add i64 %count, 1
  store i64 %more, ptr %count.at
  %number = inttoptr i64 %count to ptr
  store ptr %number, ptr %result
  call void @npu.tell(ptr %self, i64 $NPU_LOAD, i64 %bytes, i64 0)
  call void @npu.send(ptr %self, ptr %code, i64 %bytes)
  %error = call ptr @npu.listen(ptr %self, ptr null)
  ret ptr %error
}

define internal i64 @npu.allocate(ptr %self, i64 %bytes, i32 %zeroed) nounwind {
entry:
  %cell = alloca ptr
  %status = call i32 @posix_memalign(ptr %cell, i64 $ALIGNMENT, i64 %bytes)
  switch i32 %status, label %failed [i32 0, label %allocated]
failed:
  ret i64 0
allocated:
  %memory = load ptr, ptr %cell
  %is.zeroed = icmp ne i32 %zeroed, 0
  %zeros = select i1 %is.zeroed, i64 %bytes, i64 0
  call ptr @memset(ptr %memory, i32 0, i64 %zeros)
  %address = ptrtoint ptr %memory to i64
  ret i64 %address
}

define internal void @npu.free(ptr %self, i64 %address) nounwind {
  %memory = inttoptr i64 %address to ptr
  call void @free(ptr %memory)
  ret void
}

define internal ptr @npu.copy(ptr %self, i64 %target, i64 %source, i64 %bytes) nounwind {
  %to = inttoptr i64 %target to ptr
  %from = inttoptr i64 %source to ptr
  call ptr @memmove(ptr %to, ptr %from, i64 %bytes)
  ret ptr null
}

define internal ptr @npu.launch(ptr %self, ptr %program, ptr %arguments, i64 %count) nounwind {
entry:
  %ours = call i1 @npu.is_ours(ptr %self)
  br i1 %ours, label %launch, label %forked
forked:
  ret ptr @npu.forked
launch:
  %number = ptrtoint ptr %program to i64
  %counter = load ptr, ptr %arguments
  %regions.at = getelementptr i64, ptr %arguments, i64 1
  %regions = lshr i64 %count, 1
  %bytes = shl i64 %regions, 4
  call void @npu.tell(ptr %self, i64 $NPU_LAUNCH, i64 %number, i64 %regions)
  call void @npu.send(ptr %self, ptr %regions.at, i64 %bytes)
  %error = call ptr @npu.listen(ptr %self, ptr %counter)
  ret ptr %error
}

; A launch has ended when it returns.
define internal ptr @npu.wait(ptr %self) nounwind {
  ret ptr null
}
