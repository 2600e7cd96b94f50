"""Reading and measuring a model."""
