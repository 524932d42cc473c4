"""Bookkeeping for a paged KV cache whose full blocks can be shared."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

BLOCK_TOKENS = 16


def block_keys(tokens: Sequence[Hashable], model: str = "") -> list[int]:
    """A key for each full block, which also stands for everything before that block."""
    keys, key = [], hash(model)
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        key = hash((key, *tokens[end - BLOCK_TOKENS : end]))
        keys.append(key)
    return keys


class KvCache:
    """A block is private to one request, shared under a key, idle (kept until its room is needed), or empty."""

    def __init__(self, capacity_tokens: int) -> None:
        self.capacity = capacity_tokens // BLOCK_TOKENS
        self._private = 0
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def used(self) -> int:
        return self._private + len(self._holders)

    def match(self, keys: list[int]) -> list[int]:
        """The leading keys whose blocks are present."""
        for count, key in enumerate(keys):
            if key not in self._holders and key not in self._idle:
                return keys[:count]
        return keys

    def reserve(self, private: int, shared: Sequence[int] = ()) -> bool:
        """Take new private blocks and hold shared ones: all of them, or none if they do not fit."""
        if self.used + private + sum(key not in self._holders for key in shared) > self.capacity:
            return False
        for key in shared:
            self._hold(key)
        self._private += private
        while self.used + len(self._idle) > self.capacity:
            self._idle.popitem(last=False)
        return True

    def share(self, key: int) -> None:
        """Turn one of the caller's private blocks into a shared one."""
        self._private -= 1
        self._hold(key)

    def release(self, private: int, shared: Sequence[int]) -> None:
        self._private -= private
        # Last block first, so that eviction eats a prompt from its end and leaves a usable prefix.
        for key in reversed(shared):
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
                self._idle[key] = None

    def reset(self) -> bool:
        """Forget cached prefixes. Like vLLM, refuse while any request holds blocks."""
        if self.used:
            return False
        self._idle.clear()
        return True

    def _hold(self, key: int) -> None:
        self._idle.pop(key, None)
        self._holders[key] = self._holders.get(key, 0) + 1
