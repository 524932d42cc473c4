"""Sockets, stamps, workers and their coordinator."""
