"""How weights are stored: the registry, rounding rules, scales and bit packing."""
