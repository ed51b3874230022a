"""Auditing a model on images with known classes."""
