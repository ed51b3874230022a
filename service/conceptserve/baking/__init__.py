"""The offline job that builds a bundle from a model and images."""
