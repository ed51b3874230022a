"""Sources of concept labels: examples, words and discovery."""
