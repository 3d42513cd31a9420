"""Long-context attention research on JAX and Flax."""
