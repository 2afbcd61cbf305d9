"""What the steps did: how many were clipped or skipped and why, and each parameter's norms."""
