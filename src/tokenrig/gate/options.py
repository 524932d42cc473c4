"""What the flags of `tokenrig gate` choose."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenrig.errors import TokenrigError


@dataclass(frozen=True, kw_only=True)
class Options:
    history: Path | None = None
    record: bool = False
    against: Path | None = None
    commit: str | None = None
    waives: Sequence[Path] = ()
    platform: str | None = None
    select: Sequence[str] = ()
    shard: tuple[int, int] | None = None  # which, from 1, and of how many
    out: Path | None = None
    resume: bool = False
    overrides: Mapping[str, Any] = field(default_factory=dict)
    modes: Sequence[str] = ()
    model_map: Sequence[str] = ()
    models_root: str | None = None
    sim: bool = False
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.against and (self.history or self.record):
            raise TokenrigError("--against takes the place of a history; leave out --history and --record")
        if self.record and not self.history:
            raise TokenrigError("--record needs a file to record in; add --history FILE")
        if self.resume and not self.out:
            raise TokenrigError("--resume needs the folder of the interrupted gate; add --out DIR")
        if self.history and self.out and self.history.resolve().is_relative_to(self.out.resolve()):
            raise TokenrigError("--history: must outlast one gate's folder; give a file outside --out")
        if self.platform and not self.waives:
            raise TokenrigError("--platform chooses among waivers; add --waives FILE")
        if not 0 < self.scale <= 1:
            raise TokenrigError("--scale: expected a number over 0 and at most 1, such as 0.05")
        if self.shard and not 1 <= self.shard[0] <= self.shard[1]:
            raise TokenrigError("--shard: expected I/N with I from 1 to N, such as 1/4")
        if self.commit is not None and not (0 < len(self.commit) <= 200 and self.commit.isprintable()):
            raise TokenrigError("--commit: expected one line of 1 to 200 characters")
