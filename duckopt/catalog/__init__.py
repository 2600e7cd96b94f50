"""What works across all learners: choosing, comparing, opening and resuming them."""
