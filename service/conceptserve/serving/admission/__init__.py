"""Admission control: API keys, request parsing, memory budgets and scheduling."""
