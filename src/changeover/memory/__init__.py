"""Memory that another process can map, and memory that sleeps and wakes at fixed addresses."""
