"""The local search and its moves."""
