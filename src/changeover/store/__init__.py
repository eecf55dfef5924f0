"""An object store as the address: its format, and how versions are written to it and read from it."""
