"""The GPU back end: the traced graph as Triton source, for NVIDIA and AMD."""
