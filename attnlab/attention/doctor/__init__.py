"""Checks each backend on this machine against the reference, times it, and remembers the verdict."""
