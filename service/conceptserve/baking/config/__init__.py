"""The settings of a bake, and their resolution to one request and one model."""
