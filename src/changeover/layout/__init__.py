"""Which boxes of which checkpoint tensors a rank holds, and the ways to learn it."""
