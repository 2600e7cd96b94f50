"""Growing greedy trees on binned rows."""
