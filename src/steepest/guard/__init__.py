"""Tells whether a plan still fits its tensors."""
