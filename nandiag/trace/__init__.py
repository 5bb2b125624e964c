"""Check every op, keep the step's tape, and remember where non-finite values were made."""
