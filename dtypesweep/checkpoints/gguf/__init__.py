"""GGUF files, as llama.cpp runs them. These modules are slow to import."""
