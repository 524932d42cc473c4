"""The patterns that select, waive and look up cases."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches_any(pattern: str, names: Iterable[str]) -> bool:
    """Only `*` and `?` are wildcards, since test ids are full of brackets."""
    literal = pattern.replace("[", "[[]")
    return any(fnmatchcase(name, literal) for name in names)
