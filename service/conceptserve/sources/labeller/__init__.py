"""The image-text model that finds words in images, and its vocabulary."""
