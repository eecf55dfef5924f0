"""Messages between ranks, and the routes that bytes take."""
