"""Records what a rule does, as a graph."""
