"""Running a model in PyTorch, for its logits, features and gradients."""
