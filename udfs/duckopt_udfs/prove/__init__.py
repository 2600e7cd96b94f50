"""Branch and bound: the kernels that prove a tree optimal."""
