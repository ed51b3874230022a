"""Inspecting, evaluating and comparing bundles."""
