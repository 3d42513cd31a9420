"""Patterns, and the path from a pattern to the kernels."""
