"""Where the running script is: its step, phase, layer and batch, and what to tell its owner."""
