; The host of a model for a device. It carries out what the interpreter asks, through a driver's table of functions.
; Those that can fail return null, or a message that lasts.

%Driver = type { ptr, ptr, ptr, ptr, ptr, ptr, ptr, ptr }  ; open, close, load, allocate, free, copy, launch, wait
%Entry = type { ptr, i64, ptr }  ; code, its bytes, name

; Opens the device, loads the code, and uploads the weights. Returns a status.
define internal i32 @open_device(ptr %handle) nounwind {
entry:
  %driver = load %Driver, ptr @driver
  %open = extractvalue %Driver %driver, 0
  %load = extractvalue %Driver %driver, 2
  %device.at = getelementptr %Handle, ptr %handle, i64 0, i32 9
  %refusal = call ptr %open(ptr %device.at)
  %device = load ptr, ptr %device.at
  br label %next
next:
  %n = phi i64 [0, %entry], [%n.next, %one]
  %error = phi ptr [%refusal, %entry], [%problem, %one]
  %failed = icmp ne ptr %error, null
  br i1 %failed, label %unusable, label %test
test:
  %more = icmp ult i64 %n, $ENTRIES
  br i1 %more, label %one, label %upload
one:
  %entry.at = getelementptr %Entry, ptr @entries, i64 %n
  %e = load %Entry, ptr %entry.at
  %code = extractvalue %Entry %e, 0
  %bytes = extractvalue %Entry %e, 1
  %name = extractvalue %Entry %e, 2
  %loaded.at = getelementptr %Handle, ptr %handle, i64 0, i32 10, i64 %n
  %problem = call ptr %load(ptr %device, ptr %code, i64 %bytes, ptr %name, ptr %loaded.at)
  %n.next = add i64 %n, 1
  br label %next
upload:
  %status = call i32 @perform(ptr %handle, i64 $DO_UPLOAD, ptr null)
  ret i32 %status
unusable:
  ret i32 $TW_NO_DEVICE
}

define internal void @close_device(ptr %handle) nounwind {
entry:
  %device.at = getelementptr %Handle, ptr %handle, i64 0, i32 9
  %device = load ptr, ptr %device.at
  %none = icmp eq ptr %device, null
  br i1 %none, label %done, label %opened
opened:
  %driver = load %Driver, ptr @driver
  %close = extractvalue %Driver %driver, 1
  call void %close(ptr %device)
  br label %done
done:
  ret void
}

; `Code.finish` of runtime/vm/frames.py. Returns where the routine goes on, or null if the device has failed.
define internal ptr @serve(ptr %handle) nounwind {
entry:
  %driver = load %Driver, ptr @driver
  %device.at = getelementptr %Handle, ptr %handle, i64 0, i32 9
  %device = load ptr, ptr %device.at
  %asked.at = getelementptr i64, ptr %handle, i64 $ASKED
  %at = load ptr, ptr %asked.at
  %instruction = load [4 x i64], ptr %at
  %after = getelementptr i64, ptr %at, i64 4
  %negated = extractvalue [4 x i64] %instruction, 0
  %a = extractvalue [4 x i64] %instruction, 1
  %b = extractvalue [4 x i64] %instruction, 2
  %c = extractvalue [4 x i64] %instruction, 3
  %ra = getelementptr i64, ptr %handle, i64 %a
  %rb = getelementptr i64, ptr %handle, i64 %b
  %rc = getelementptr i64, ptr %handle, i64 %c
  %op = sub i64 0, %negated
  switch i64 %op, label %waiting [
    i64 $ALLOCATE, label %allocating  i64 $RELEASE, label %releasing  i64 $COPY, label %copying  i64 $LAUNCH, label %gather
  ]
allocating:
  %allocate = extractvalue %Driver %driver, 3
  %wanted = load i64, ptr %rb
  %wide = xor i64 %c, 1
  %zeroed = trunc i64 %wide to i32
  %address = call i64 %allocate(ptr %device, i64 %wanted, i32 %zeroed)
  store i64 %address, ptr %ra
  ret ptr %after
releasing:
  %old = load i64, ptr %ra
  switch i64 %old, label %freeing [i64 0, label %idle]
freeing:
  %free = extractvalue %Driver %driver, 4
  call void %free(ptr %device, i64 %old)
  br label %idle
idle:
  ret ptr %after
copying:
  %bytes = load i64, ptr %rc
  switch i64 %bytes, label %moving [i64 0, label %idle]
moving:
  %copy = extractvalue %Driver %driver, 5
  %target = load i64, ptr %ra
  %source = load i64, ptr %rb
  %uncopied = call ptr %copy(ptr %device, i64 %target, i64 %source, i64 %bytes)
  br label %check
gather:
  %n = phi i64 [0, %entry], [%n.next, %argument]
  %words.at = getelementptr [3 x i64], ptr %after, i64 %n
  %gathered.at = getelementptr i64, ptr %handle, i64 $GATHERED
  %gathered = load ptr, ptr %gathered.at
  %more = icmp ult i64 %n, %c
  br i1 %more, label %argument, label %launching
argument:
  %words = load [3 x i64], ptr %words.at
  %first = extractvalue [3 x i64] %words, 0
  %offset = extractvalue [3 x i64] %words, 1
  %third = extractvalue [3 x i64] %words, 2
  %start.at = getelementptr i64, ptr %handle, i64 %first
  %added.at = getelementptr i64, ptr %handle, i64 %third
  %start = load i64, ptr %start.at
  %added = load i64, ptr %added.at
  %moved = add i64 %start, %offset
  %value = add i64 %moved, %added
  %value.at = getelementptr i64, ptr %gathered, i64 %n
  store i64 %value, ptr %value.at
  %n.next = add i64 %n, 1
  br label %gather
launching:
  %launch = extractvalue %Driver %driver, 6
  %loaded.at = getelementptr %Handle, ptr %handle, i64 0, i32 10, i64 %a
  %loaded = load ptr, ptr %loaded.at
  %unlaunched = call ptr %launch(ptr %device, ptr %loaded, ptr %gathered, i64 %c)
  br label %check
waiting:
  %wait = extractvalue %Driver %driver, 7
  %unfinished = call ptr %wait(ptr %device)
  br label %check
check:
  %error = phi ptr [%uncopied, %moving], [%unlaunched, %launching], [%unfinished, %waiting]
  %next = phi ptr [%after, %moving], [%words.at, %launching], [%after, %waiting]
  %fine = icmp eq ptr %error, null
  br i1 %fine, label %done, label %failed
done:
  ret ptr %next
failed:
  %why.at = getelementptr %Handle, ptr %handle, i64 0, i32 5
  store ptr %error, ptr %why.at
  ret ptr null
}
