"""The base classes of the learners."""
