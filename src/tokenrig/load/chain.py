"""A conversation under way: which calls wait for which, and the replies that later ones carry."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec

from tokenrig.load.messages import Job
from tokenrig.wire.apis import APIS
from tokenrig.wire.http import frame
from tokenrig.wire.reply import Reply
from tokenrig.wire.request import Request
from tokenrig.workload.conversation import Conversation, Message, ReplyTo
from tokenrig.workload.schedule import Schedule

_MOST_PREPARED_BYTES = 32 << 20


class Chain:
    __slots__ = ("calls", "first_request", "index", "open", "replies", "waiting")

    def __init__(self, index: int, calls: Conversation) -> None:
        self.index = index
        self.calls = calls
        self.open = len(calls)  # calls whose responses have not ended
        self.waiting = {number: set(call.after) for number, call in enumerate(calls) if call.after}
        self.replies: dict[int, dict[str, Any]] = {}
        self.first_request: bytes | None = None

    def succeeded(self, number: int, reply: Reply) -> list[int]:
        """Keep the answer, without its reasoning. Returns the calls that now wait for nothing."""
        self.replies[number] = {"role": "assistant", "content": reply.text}
        for awaited in self.waiting.values():
            awaited.discard(number)
        return self._remove([later for later, awaited in self.waiting.items() if not awaited])

    def failed(self, number: int) -> list[int]:
        """Returns the calls that can now never go."""
        lost = {number}
        for later, awaited in self.waiting.items():
            if awaited & lost:
                lost.add(later)
        return self._remove(sorted(lost - {number}))

    def _remove(self, numbers: list[int]) -> list[int]:
        for number in numbers:
            del self.waiting[number]
        return numbers


class Supply:
    """Turns conversations into bytes, ahead of time where the pacer can say which come next."""

    def __init__(self, job: Job, schedule: Schedule, head: bytes, foreseen: range, depth: int) -> None:
        self._job, self._schedule, self._head, self._depth = job, schedule, head, depth
        self._api = APIS[job.route.api]
        self._foreseen: Iterator[int] = iter(foreseen)
        self._prepared: deque[Chain] = deque()
        self._prepared_bytes = 0

    def prepare_one(self) -> bool:
        if len(self._prepared) >= self._depth or self._prepared_bytes > _MOST_PREPARED_BYTES:
            return False
        index = next(self._foreseen, None)
        if index is None:
            return False
        chain = self._chain(index)
        chain.first_request = self.request(chain, 0)
        self._prepared_bytes += len(chain.first_request)
        self._prepared.append(chain)
        return True

    def take(self, index: int) -> Chain:
        if not self._prepared:
            next(self._foreseen, None)
            return self._chain(index)
        chain = self._prepared.popleft()
        self._prepared_bytes -= len(chain.first_request or b"")
        return chain

    def request(self, chain: Chain, number: int) -> bytes:
        if number == 0 and chain.first_request:
            data, chain.first_request = chain.first_request, None
            return data
        call, route = chain.calls[number], self._job.route
        messages = [
            chain.replies[message.call] if isinstance(message, ReplyTo) else self._written(message)
            for message in call.messages
        ]
        body = self._api.body(Request(route.model, messages, call.output_tokens), route.options)
        return frame(self._head, msgspec.json.encode(body))

    def _chain(self, index: int) -> Chain:
        return Chain(index, self._schedule.conversation(self._job.source, index))

    def _written(self, message: Message) -> dict[str, Any]:
        write = self._job.writer.text
        texts = [part if isinstance(part, str) else write(part.key, part.tokens) for part in message.parts]
        return {"role": message.role, "content": " ".join(texts)}
