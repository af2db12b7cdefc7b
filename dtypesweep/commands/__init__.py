"""One file or folder a command. Each returns records, and prints nothing."""
