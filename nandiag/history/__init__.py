"""What the run was like before its fault: its curves, its settings and its batches."""
