"""The StableHLO importer, which also takes JAX's exports. Start at `model.py`, which needs jaxlib."""
