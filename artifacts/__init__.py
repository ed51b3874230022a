"""The default bundle and its recipe."""
