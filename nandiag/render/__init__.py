"""Output formats. Each reads a `Diagnosis` through `outline`, and none imports torch."""

from nandiag.render import github, html, junit, terminal

__all__ = ["github", "html", "junit", "terminal"]
