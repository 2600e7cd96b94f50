"""The push-down: where rows come from, and the Ibis expressions that aggregate them."""
