"""Loaders, one for each library or file type, and what is saved with the weights."""
