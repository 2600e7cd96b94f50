"""The table functions. Each module here adds those in its list `FUNCTIONS` to a connection."""
