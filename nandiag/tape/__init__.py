"""The failing step as plain data: capture it, store it, run it again and prove the cause on it."""
