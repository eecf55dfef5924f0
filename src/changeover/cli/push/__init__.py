"""`changeover push`: load a checkpoint into running engines."""
