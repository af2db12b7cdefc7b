"""`bench`: the speed of each dtype, for a model or for one operator."""
