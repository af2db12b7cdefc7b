"""`compare`: what has changed between two reports of one command."""
