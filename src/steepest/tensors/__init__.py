"""Helpers for torch's tensors and devices. They know nothing of optimizers."""
