"""Makes, checks and converts a parameter's state."""
