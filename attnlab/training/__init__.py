"""The training step, and the loop round it."""
