"""Running queries on each engine."""
