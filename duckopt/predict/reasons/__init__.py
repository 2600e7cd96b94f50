"""Each row's rule and ranked reasons."""
