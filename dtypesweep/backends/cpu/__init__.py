"""The CPU backend: NumPy for tiny work, and kernels compiled for this machine for the rest."""
