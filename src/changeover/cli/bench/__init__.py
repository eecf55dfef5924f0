"""`changeover bench`: time a sync of a model's shapes on this machine, beside the copy floor."""
