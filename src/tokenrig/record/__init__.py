"""The run directory: the only link between measuring and judging."""
