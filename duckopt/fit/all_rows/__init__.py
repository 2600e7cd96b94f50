"""Going on from the search of a sample, with moves that the database scores on all rows."""
