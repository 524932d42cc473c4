"""What earlier runs measured, in one SQLite file."""

from tokenrig.gate.history.records import FORMAT, Accept, CaseKey, Entry, EntryVerdict, case_key
from tokenrig.gate.history.series import Series
from tokenrig.gate.history.store import History

__all__ = ["FORMAT", "Accept", "CaseKey", "Entry", "EntryVerdict", "History", "Series", "case_key"]
