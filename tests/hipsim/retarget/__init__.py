"""Turns one kernel of an AMDGPU bitcode module into a library for the host."""
