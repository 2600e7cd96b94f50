"""Finishing a tree on all rows: thresholds, node statistics, pruning and constraints."""
