"""`quantize`: from a budget or a dtype to a GGUF file, measured."""
