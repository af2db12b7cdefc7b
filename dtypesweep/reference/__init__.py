"""Float64 operators and blocks, written as the papers write them, for checking backends."""
