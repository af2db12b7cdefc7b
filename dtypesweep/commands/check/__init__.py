"""The conformance suite: every operator and kernel variant against the reference."""
