"""Find the step, layer, function and line of the first NaN in a PyTorch training script."""
