"""How ranks meet, what they say to each other, and who leads a sync."""
