"""Keeps, reads and swaps in the average of the weights."""
