"""Backends that run the model after a cache miss."""
