"""Thin wrappers that tell a listener what torch is doing, and pass the script's call on."""
