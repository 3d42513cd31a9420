"""Context parallelism: each device holds a stretch of every sequence, and fetches the keys that its queries see."""
