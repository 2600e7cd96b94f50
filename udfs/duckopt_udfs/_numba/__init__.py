"""Compiling and caching kernels. The only user of numba's internals."""
