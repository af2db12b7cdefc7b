"""Runs a model on its input, and measures the loss and the time."""
