"""What is done to values on their way to an engine."""
