"""What `run` and `watch` share: the step counter, the names of things and the meaning of harm."""
