"""Sparse deltas: find which elements have changed since the last version, code that, and apply it."""
