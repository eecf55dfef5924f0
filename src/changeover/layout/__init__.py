"""Which part of which checkpoint tensor lies where on a rank."""
