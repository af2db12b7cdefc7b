"""The CPU backend, which needs only NumPy."""
