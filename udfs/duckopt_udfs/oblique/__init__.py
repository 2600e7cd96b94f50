"""Fitting hyperplane splits."""
