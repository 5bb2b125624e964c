"""Find, measure and read tensors. Nothing here knows about training."""
