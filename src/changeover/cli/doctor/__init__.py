"""`changeover doctor`: check a machine before a job finds its faults."""
