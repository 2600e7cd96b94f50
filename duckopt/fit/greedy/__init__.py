"""The greedy grower, and CART, forests and boosting on top of it."""
