"""Fitting: from training data and settings to a model. Nothing here knows a learner."""
