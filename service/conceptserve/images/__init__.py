"""Image decoding and preprocessing, and the geometry between an image and a model's input."""
