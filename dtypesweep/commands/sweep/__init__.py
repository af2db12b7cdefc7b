"""The sweep: one row for each dtype."""
