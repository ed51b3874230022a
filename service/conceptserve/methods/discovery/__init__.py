"""Discovering, clustering and matching concepts without labels."""
