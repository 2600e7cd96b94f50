"""The push-down: the Ibis expressions that aggregate the training rows."""
