"""Choosing splits on an ensemble's predictions in place of noisy labels (distillation)."""
