"""Proving a tree optimal, or bounding how far from optimal it is."""
