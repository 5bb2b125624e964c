"""Output formats. Each reads a `Diagnosis` through `outline`, and none imports torch."""

from nandiag.render import terminal

__all__ = ["terminal"]
