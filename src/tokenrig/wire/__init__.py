"""Bytes to events and back. No sockets and no clocks."""
