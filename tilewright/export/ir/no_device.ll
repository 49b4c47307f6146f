; In place of device.ll, for a model that runs on the CPU.

define internal i32 @open_device(ptr %handle) nounwind {
  ret i32 0
}

define internal void @close_device(ptr %handle) nounwind {
  ret void
}

define internal ptr @serve(ptr %handle) nounwind {
  ret ptr null
}
