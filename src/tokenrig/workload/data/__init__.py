"""Data files and traces as sources of conversations."""
