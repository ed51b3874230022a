"""Concept detectors: whether a concept is present in an image, and where."""
