"""Gradients in 8 bits: the tensor in `p.grad`, its memory, and the kernels that fill and read it."""
