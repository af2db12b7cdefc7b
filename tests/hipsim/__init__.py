"""A stand-in HIP runtime that runs AMDGPU kernels on the CPU; see docs/simulator.md."""
