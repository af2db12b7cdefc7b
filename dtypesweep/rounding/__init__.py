"""Rounding that learns from a model's inputs, and the choice of a dtype for each matrix."""
