"""Shared types and utilities: results, options, errors, storage, text and threads. No torch."""
