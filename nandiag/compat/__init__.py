"""Every private torch name that nandiag uses, and every patch of torch, with its reason."""
