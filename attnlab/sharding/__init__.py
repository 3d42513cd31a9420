"""The device mesh, how weights and activations are sharded over it, and agreement between its hosts."""
