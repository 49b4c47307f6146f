"""Seeded random ONNX models of 3 to 15 nodes. `python -m tests.random_onnx SEED` minimises one that is miscompiled."""
