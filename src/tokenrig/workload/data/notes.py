"""Counting the rows that were left out or changed, so that none goes unmentioned."""

from collections import Counter

from tokenrig.errors import TokenrigError

MOST_NAMED = 3
NOT_UTF8 = "file that is not UTF-8 was read as Windows-1252"


class Notes:
    def __init__(self, skip_bad_rows: bool) -> None:
        self.skip_bad_rows = skip_bad_rows
        self.counts: Counter[tuple[str, str]] = Counter()
        self.places: dict[tuple[str, str], list[str]] = {}

    def note(self, what: str, place: str, advice: str) -> None:
        self.counts[what, advice] += 1
        if self.counts[what, advice] <= MOST_NAMED:
            self.places.setdefault((what, advice), []).append(place)

    def bad_row(self, place: str, problem: object) -> None:
        if not self.skip_bad_rows:
            raise TokenrigError(f"{place}: {problem} (data.skip_bad_rows leaves bad rows out)")
        self.note("skipped as bad", f"{place}: {problem}", "Mend them to have them sent.")

    def findings(self) -> list[tuple[str, str, str]]:
        found = []
        for (what, advice), count in self.counts.items():
            places = "; ".join(self.places[what, advice]) + ("; ..." if count > MOST_NAMED else "")
            if what == NOT_UTF8:
                found.append(("data_encoding", f"A {what}: {places}.", advice))
            else:
                found.append(("data_rows", f"{count:,} {'row' if count == 1 else 'rows'} {what} ({places}).", advice))
        return found
