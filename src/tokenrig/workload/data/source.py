"""The spool that a data file is read into, and the source that workers read it back through."""

import os
import struct
import weakref
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenrig.workload.conversation import Call, Conversation, Filler, History, Message, ReplyTo, Source
from tokenrig.workload.data.packing import unpack
from tokenrig.workload.data.rows import Turn

ENTRY = struct.Struct("<QId")  # in the index: a conversation's offset and size in the spool, and its time


class DataSource(Source):
    size: int

    def __init__(self, name: str, folder: Path, added_tokens: int) -> None:
        self.name = name
        self.spool = folder / "spool"
        self.index = folder / "index"
        self.added_tokens = added_tokens
        self.size = 0

    def conversation(self, stage: int, index: int) -> Conversation:
        lap, row = divmod(index, self.size)
        entries, spool = self._descriptors
        offset, size, _ = ENTRY.unpack(os.pread(entries, ENTRY.size, row * ENTRY.size))
        scope = f"{stage}/{lap}"
        keys = f"{self.name}/{scope}/"
        turns = unpack(os.pread(spool, size, offset), keys).turns
        calls: Conversation = []
        log: list[Message | ReplyTo] = []
        for number, turn in enumerate(turns):
            own = turn.messages or self._synthetic(turn, keys, f"{keys}row/{row}/{number}")
            tokens = turn.input_tokens or 0
            if turn.history:
                before = calls[-1]
                log += ReplyTo(number - 1, tuple(turns[number - 1].reply_tool_calls)), *own
                tokens += (before.input_tokens or 0) + (before.output_tokens or 0)
            else:
                log = list(own)
            after = tuple(turn.after) if turn.after is not None else (number - 1,) if number else ()
            calls.append(
                Call(
                    History((), log, 0, len(log)) if turn.history else own,
                    tokens,
                    turn.output_tokens,
                    after,
                    turn.pause_s or 0.0,
                    model=turn.model,
                    body=turn.body,
                    token_ids=turn.token_ids or False,
                    reuse_scope=scope,
                )
            )
        return calls

    def times(self) -> Iterator[float]:
        with self.index.open("rb") as index:
            while self.timed and (entries := index.read(ENTRY.size * 4096)):
                for _, _, time in ENTRY.iter_unpack(entries):
                    yield time

    def _synthetic(self, turn: Turn, keys: str, own_key: str) -> tuple[Message, ...]:
        if turn.token_ids:
            return ()
        # What the server adds comes off the end, so that equal blocks stay equal.
        tokens = max((turn.input_tokens or 0) - (0 if turn.history else self.added_tokens), 1)
        parts = []
        if ids := turn.hash_ids:
            block, prefix = turn.block_tokens, f"{keys}block/{turn.block_scope}/"
            whole = min(len(ids), tokens // block)
            parts = [Filler(f"{prefix}{hash_id}", block) for hash_id in ids[:whole]]
            tokens -= whole * block
            if whole < len(ids):
                own_key = f"{prefix}{ids[whole]}"
        if tokens:
            parts.append(Filler(own_key, tokens))
        return (Message("user", tuple(parts)),)

    @cached_property
    def _descriptors(self) -> list[int]:
        descriptors = [os.open(file, os.O_RDONLY) for file in (self.index, self.spool)]
        for descriptor in descriptors:
            weakref.finalize(self, os.close, descriptor)
        return descriptors

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_descriptors"}
