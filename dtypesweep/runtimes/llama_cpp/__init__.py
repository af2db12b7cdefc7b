"""llama.cpp, and its GGUF files. Only `find_runtime` may import from here."""
