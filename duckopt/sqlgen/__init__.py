"""SQL text: literals, quoting and dialects. The only user of Ibis's and sqlglot's internals."""
