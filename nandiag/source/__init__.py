"""Reading the script's source code, for its own tests for NaN."""
