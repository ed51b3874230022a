"""The cache directory, atomic writes and remote directories."""
