"""Conversion of images into a model's input, on a CPU or a GPU."""
