"""The patches behind `--device`. `nandiag.devices` chooses which of them to install."""
