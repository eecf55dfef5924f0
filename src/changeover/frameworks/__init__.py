"""Training frameworks and schedulers. Each is imported only when it is used."""
