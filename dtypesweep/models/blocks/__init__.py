"""The blocks that models are made of, a file for each kind."""
