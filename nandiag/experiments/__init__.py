"""Run a fault's tape with one change at a time, to find what cures it and whose fault it is."""
