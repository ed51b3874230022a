"""Evaluation of a bundle's explanations against labels or the labeller."""
