"""One diagnosis of one running script, from its first op to its verdict."""
