"""Compares what a backend computes with the float64 reference."""
