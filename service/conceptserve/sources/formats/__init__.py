"""One reader for each format of concept data."""
