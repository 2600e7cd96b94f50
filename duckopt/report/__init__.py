"""A model for people to read: text, rules, plots and the HTML page."""
