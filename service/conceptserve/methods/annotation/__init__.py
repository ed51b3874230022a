"""Automatic labels for image regions: vocabulary words and colors."""
