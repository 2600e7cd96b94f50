"""The SQL functions, and what carries their arguments and results through DuckDB."""
