"""Tasks: from targets to additive statistics, and from their sums to predictions."""
