"""Output formats. Each reads a `Diagnosis` through `outline`, and none imports torch."""
