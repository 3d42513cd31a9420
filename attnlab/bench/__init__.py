"""Timings of attention, training, evaluation and data. Each result is checked before it is timed."""
