"""Follow a culprit's finite operands back along the tape, to what made them as they are."""
