"""The PyTorch engine, on a CPU or with CUDA."""
