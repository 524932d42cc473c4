"""The records of one key, and the baseline that follows from them."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from statistics import median

from msgspec.structs import replace

from tokenrig.gate.history.records import Accept, CaseKey, Entry, Record
from tokenrig.gate.rule import DEFAULT_TOLERANCE, MIN_BASELINE_RUNS


@dataclass(frozen=True)
class Series:
    key: CaseKey
    entries: list[Entry]  # oldest first, regressed ones too
    accepts: list[Accept]

    @classmethod
    def of(cls, key: CaseKey, records: Iterable[Record]) -> "Series":
        ordered = sorted(records, key=lambda record: (record.at, record.id))
        entries = [record for record in ordered if isinstance(record, Entry)]
        return cls(key, entries, [record for record in ordered if isinstance(record, Accept)])

    @property
    def metric_names(self) -> list[str]:
        """The gated ones first."""
        return sorted(self._names, key=lambda name: (name not in self.tolerances, name))

    @cached_property
    def tolerances(self) -> dict[str, float]:
        """Of the metrics that the latest run was gated on. If it does not say, as in an import, of all."""
        latest = self.entries[-1].tolerances if self.entries else {}
        return latest or dict.fromkeys(self._names, DEFAULT_TOLERANCE)

    @property
    def _names(self) -> set[str]:
        return {name for entry in self.entries for name in entry.metrics}

    def before(self, moment: datetime) -> "Series":
        entries = [entry for entry in self.entries if entry.at < moment]
        return Series(self.key, entries, [accept for accept in self.accepts if accept.at < moment])

    def serving(self) -> list[Entry]:
        """The measured runs of the baseline."""
        if not self.accepts:
            return [entry for entry in self.entries if entry.sound]
        accept = self.accepts[-1]
        accepted = set(accept.runs)
        return [entry for entry in self.entries if entry.id in accepted or (entry.sound and entry.at > accept.at)]

    def baseline(self) -> list[Entry]:
        """While an accept has too few runs for a verdict, stand-ins come first: the old scatter at the new level."""
        measured = self.serving()
        missing = MIN_BASELINE_RUNS - len(measured)
        if not (self.accepts and measured and missing > 0):
            return measured
        stand_ins: list[dict[str, float]] = [{} for _ in range(missing)]
        for name, scatter in self.accepts[-1].scatter.items():
            if (values := values_of(measured, name)) and len(ratios := scatter[-missing:]) == missing:
                for metrics, ratio in zip(stand_ins, ratios, strict=True):
                    metrics[name] = median(values) * ratio / median(ratios)
        return [replace(measured[0], id="", run=None, metrics=metrics) for metrics in stand_ins if metrics] + measured


def values_of(entries: Iterable[Entry], metric: str) -> list[float]:
    return [entry.metrics[metric] for entry in entries if metric in entry.metrics]
