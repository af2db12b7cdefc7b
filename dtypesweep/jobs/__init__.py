"""What the commands do. Jobs return plain records, and print nothing."""
