"""What a trainer holds: one file for each kind of model that can be sent."""
