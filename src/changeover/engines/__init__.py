"""Inference engines: `base` is what they share, and each other folder is one engine."""
