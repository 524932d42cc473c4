"""Judging a run against the history of its case."""
