"""Context parallelism: each device holds a shard of every sequence, and fetches the keys that its queries see."""
