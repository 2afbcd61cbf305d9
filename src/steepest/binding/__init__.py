"""Binds programs to tensors, on any back end."""
