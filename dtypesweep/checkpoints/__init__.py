"""Finds and reads a checkpoint's files, in any of their layouts."""
