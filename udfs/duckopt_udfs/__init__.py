"""The numba kernels that search aggregates for a tree. They import only numpy and numba."""
