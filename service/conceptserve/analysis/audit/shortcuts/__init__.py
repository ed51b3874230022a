"""Finding shortcuts: cues other than the object that decide predictions, tested by intervention."""
