"""The PyTorch side of each workload of tools/benchmark.py."""
