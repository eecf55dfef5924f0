"""Other projects' models and engines. Each is imported only when it is used."""
