"""Readers of concept examples, class labels and name lists, and the image-text labeller."""
