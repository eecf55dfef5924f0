"""`changeover plan`: what a deployment will move and hold, worked out with no GPU and no weights."""
