"""The command line. Nothing here imports torch."""
