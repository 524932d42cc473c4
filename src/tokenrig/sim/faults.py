"""Which request gets which fault."""

from collections import Counter
from fractions import Fraction
from typing import get_args

from tokenrig.sim.connection import ApiError
from tokenrig.sim.settings import Fault

KINDS: tuple[Fault, ...] = get_args(Fault)
TRANSFER_KINDS: tuple[Fault, ...] = ("skip_transfer", "corrupt_transfer")
REPLY_KINDS = tuple(kind for kind in KINDS if kind not in TRANSFER_KINDS)


class FaultPicker:
    """Deals faults by count, not by chance. When two fall on one request, the commoner waits for the next."""

    def __init__(self, shares: dict[Fault, float], kinds: tuple[Fault, ...] = REPLY_KINDS) -> None:
        self._kinds = kinds
        self._shares = sorted((Fraction(shares[k]).limit_denominator(10**9), k) for k in kinds if k in shares)
        self._requests = 0
        self._dealt: Counter[Fault] = Counter()

    def pick(self, header: bytes | None, is_probe: bool) -> Fault | None:
        if header is not None:
            named = header.decode("latin-1").strip()
            if named not in KINDS:
                raise ApiError(400, f"x-sim-fault must be one of: {', '.join(KINDS)}.")
            return named if named in self._kinds else None
        if is_probe:
            return None
        self._requests += 1
        for share, kind in self._shares:
            if self._dealt[kind] + 1 <= share * self._requests:
                self._dealt[kind] += 1
                return kind
        return None
