"""Declaring parameters, and resolving them against the features."""
