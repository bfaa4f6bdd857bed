"""Packs that run our XLA programs on a GPU host that has JAX but no TensorFlow. See docs/gpu.md."""
