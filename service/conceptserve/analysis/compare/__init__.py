"""Comparison of two or more bundles."""
