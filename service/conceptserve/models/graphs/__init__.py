"""Models as data: the stored graph, and its converters from PyTorch and ONNX."""
