"""Open, scan and load the checkpoints that users' own scripts save."""

from nandiag.saved.loading import load_into
from nandiag.saved.opening import Saved, open_saved
from nandiag.saved.scanning import scan

__all__ = ["Saved", "load_into", "open_saved", "scan"]
