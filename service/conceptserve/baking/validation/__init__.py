"""Checks that stop a bake whose model, preprocessing or labels are wrong."""
