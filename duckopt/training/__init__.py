"""Training: from cells to a finished tree."""
