"""What nandiag knows about single libraries."""
