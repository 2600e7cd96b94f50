"""Choosing depth, cp and other settings on held-out rows."""
