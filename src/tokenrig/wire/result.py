"""What a server said in reply to one request, and when."""

from typing import Any

from msgspec import Struct

from tokenrig.wire import limits
from tokenrig.wire.dialect import ToolFragment, Update
from tokenrig.wire.failure import Failure, ReplyError, one_line

_TOOL_CALL_OVERHEAD_BYTES = 256


class _ToolCall(Struct, gc=False):
    id: str
    name: str = ""
    arguments: list[str] = []


class Reply(Struct, gc=False):
    event_ns: list[int] = []  # one stamp for each streamed event with output
    first_error_ns: int = 0  # the timing-error bound of the first of them
    error_ns: list[int] = []  # the non-zero bounds of the others
    error_events: list[int] = []  # the place in event_ns of each of those
    first_answer_ns: int | None = None  # the first output that is not reasoning
    last_read_ns: int = 0
    last_read_error_ns: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    finish_reason: str | None = None
    model: str | None = None
    extras: dict[str, Any] = {}
    failure: Failure | None = None
    kept_bytes: int = 0
    results: int = 0  # embeddings or scores, which stand in place of output
    _input_parts: dict[str, int] = {}
    _text: list[str] = []
    _reasoning: list[str] = []
    _calls: list[_ToolCall] = []
    _call_at: dict[int | None, _ToolCall] = {}

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": "".join(call.arguments)}}
            for call in self._calls
        ]

    def add_text(self, text: str, *, reasoning: bool) -> None:
        self._count(text)
        (self._reasoning if reasoning else self._text).append(text)

    def add(self, update: Update, *, streamed: bool) -> None:
        """Take in everything but the time and the outcome."""
        if update.reasoning:
            self.add_text(update.reasoning, reasoning=True)
        if update.text:
            self.add_text(update.text, reasoning=False)
        for fragment in update.tools:
            self._add_tool_fragment(fragment, streamed)
        if counts := update.counts:  # running totals, so the newest wins
            if counts.input_tokens is not None:
                self.input_tokens = counts.input_tokens
            if counts.output_tokens is not None:
                self.output_tokens = counts.output_tokens
            if counts.cached_tokens is not None:
                self.cached_tokens = counts.cached_tokens
            if counts.reasoning_tokens is not None:
                self.reasoning_tokens = counts.reasoning_tokens
        if update.input_parts:
            self._input_parts |= update.input_parts
            self.input_tokens = sum(self._input_parts.values())
        self.results += update.results
        if update.finish_reason:
            self.finish_reason = update.finish_reason
        if update.extras:
            self.extras |= update.extras
        if update.model and self.model is None and not self.event_ns:
            self.model = one_line(update.model)

    def _add_tool_fragment(self, fragment: ToolFragment, streamed: bool) -> None:
        self._count(fragment.id + fragment.name + fragment.arguments)
        call = self._call_at.get(fragment.index) if streamed else None
        # Some servers give no index, and then only a new id tells one call from the next.
        if call is None or (fragment.index is None and fragment.id not in ("", call.id)):
            call = self._call_at[fragment.index] = _ToolCall(fragment.id)
            self._calls.append(call)
            self.kept_bytes += _TOOL_CALL_OVERHEAD_BYTES
        call.id = call.id or fragment.id
        call.name = call.name or fragment.name
        call.arguments.append(fragment.arguments)

    def _count(self, text: str) -> None:
        self.kept_bytes += len(text) if text.isascii() else len(text.encode())
        if self.kept_bytes > limits.MAX_TEXT_BYTES:
            raise ReplyError("too_large", f"the reply holds over {limits.MAX_TEXT_BYTES // limits.MIB} MiB of text")
