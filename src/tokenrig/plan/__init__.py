"""The plan's schema, and reading it."""
