"""Decide the verdict from plain evidence. Nothing here imports torch or touches a live run."""
