"""Token mixers: the interface in `base.py`, and one file for each variant that is more than a pattern."""
