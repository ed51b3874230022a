"""Decoding of image files, arrays and tensors into upright 8-bit RGB pixels."""
