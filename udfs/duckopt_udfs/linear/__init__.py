"""Fitting and scoring linear leaves."""
