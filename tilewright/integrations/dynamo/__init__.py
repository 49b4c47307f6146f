"""The parts of the torch.compile backend, whose entry point is `torch_backend.py`."""
