"""The device mesh, what lies where on it, and the hosts that share it."""
