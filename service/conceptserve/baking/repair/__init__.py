"""Repairing a shortcut by refitting the last linear layer of a bundle's model."""
