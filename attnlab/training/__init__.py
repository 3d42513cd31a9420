"""Training. Start at `loop.py`, which calls the step in `step.py`."""
