"""Scoring: a model as an Ibis expression, as SQL, or applied to arrays."""
