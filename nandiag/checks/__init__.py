"""The checks for harm. Each measures some tensors, and returns what it found."""
