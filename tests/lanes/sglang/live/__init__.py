"""What callers do to live engines at TP2."""
