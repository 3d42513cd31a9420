"""Sweep tables and plots, and the attention viewer."""
