"""How bytes travel: one file for each way, and the shared memory that they have in common."""
