"""The script's models and optimizers, their tensors, and their Python state."""
