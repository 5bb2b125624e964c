"""One reader per way of storing tensors on disk. `saved/opening.py` chooses between them."""
