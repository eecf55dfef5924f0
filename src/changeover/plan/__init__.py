"""Two layouts in, copies out. Plain data: nothing here touches memory, a socket or an engine."""
