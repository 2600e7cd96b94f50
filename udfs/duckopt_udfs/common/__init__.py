"""The data layout, losses and arithmetic that all kernels share."""
