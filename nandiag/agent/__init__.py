"""What runs in the script's own processes."""
