"""The stages of a bake. `baking.pipeline` gives their order."""
