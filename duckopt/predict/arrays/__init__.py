"""A model applied to NumPy arrays."""
