"""Where operators run: the CPU, or a GPU through one driver file for each vendor."""
