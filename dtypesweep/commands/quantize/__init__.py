"""`quantize`: from a budget or a dtype to a file for a runtime, measured."""
