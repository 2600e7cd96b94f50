"""The public learners. They import the engine only when they fit or score."""
