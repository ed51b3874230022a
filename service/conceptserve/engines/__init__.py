"""Inference engines: PyTorch, CUDA and OpenVINO behind one interface."""
