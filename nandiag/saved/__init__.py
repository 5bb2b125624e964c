"""Open, scan and load the checkpoints that users' own scripts save."""

from nandiag.saved.loading import is_loaded, load_into
from nandiag.saved.opening import Saved, open_saved
from nandiag.saved.scanning import scan
from nandiag.saved.timeline import checkpoints_of, scan_job, step_of

__all__ = [
    "Saved",
    "checkpoints_of",
    "is_loaded",
    "load_into",
    "open_saved",
    "scan",
    "scan_job",
    "step_of",
]
