"""Ray places and starts processes. Weights never pass through it."""
