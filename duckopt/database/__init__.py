"""The SQL functions. Each module here that has a list `FUNCTIONS` adds them to a connection."""
