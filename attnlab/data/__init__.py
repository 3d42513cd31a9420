"""Text in, batches out: sources, tokenizers, the token cache and packing."""
