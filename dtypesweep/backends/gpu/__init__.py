"""One backend for every GPU, over a driver for each vendor."""
