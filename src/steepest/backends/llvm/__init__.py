"""The CPU back end: explicitly vectorised kernels, compiled in the process by LLVM."""
