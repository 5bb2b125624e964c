"""`nandiag probe`: try a healthy step again on edits of its batch."""
