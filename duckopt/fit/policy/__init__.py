"""What a policy tree adds: estimated rewards, and caps on treatments."""
