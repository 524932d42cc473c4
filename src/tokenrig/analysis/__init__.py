"""Metrics, findings and verdicts, as pure functions of records."""
