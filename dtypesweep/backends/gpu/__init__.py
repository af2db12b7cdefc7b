"""Everything that ROCm and CUDA share, and the one file that each has to itself."""
