"""Evaluations of a model's robustness."""
