"""Benchmarks that need more than the product: peers, a browser or the CUDA compiler. Run them with python -m."""
