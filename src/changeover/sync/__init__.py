"""Sender, Receiver and the protocol between them."""
