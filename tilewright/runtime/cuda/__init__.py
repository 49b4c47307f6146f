"""Running GPU kernels: through the CUDA driver, or on an emulator behind the same interface."""
