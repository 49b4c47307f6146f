"""Writing LLVM IR: what the CPU and the GPU share."""
