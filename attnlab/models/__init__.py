"""Flax models, all built from the same blocks."""
