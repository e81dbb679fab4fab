"""Connections to engines and clients, and the stream relay between them."""
