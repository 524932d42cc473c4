"""A gate's result and its history, for people and for CI systems. Nothing here decides anything."""
