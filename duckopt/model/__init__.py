"""The fitted model: immutable data, with no SQL and no code in it."""
