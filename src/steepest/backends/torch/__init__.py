"""The back end of tensor operations, for whatever the kernels cannot take."""
