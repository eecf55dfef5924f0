"""Run copies and checksums on a GPU or on the host."""
