"""A model as Ibis expressions and as SQL."""
