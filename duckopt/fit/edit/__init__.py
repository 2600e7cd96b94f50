"""Editing a fitted optimal tree, and measuring how much each of its parts matters."""
