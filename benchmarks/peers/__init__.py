"""Other people's kernels, timed as `dtypesweep bench` times ours. Each module imports its own."""
