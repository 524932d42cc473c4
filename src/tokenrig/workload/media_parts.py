"""Adds pictures, sounds and films to the conversations of any source."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeGuard

from msgspec.structs import replace

from tokenrig.errors import TokenrigError
from tokenrig.plan.distribution import Mix
from tokenrig.plan.media import Audio, Images, Video, sides
from tokenrig.plan.workload import Traffic
from tokenrig.workload.conversation import Conversation, Filler, History, Media, Message, Part, ReplyTo, Source
from tokenrig.workload.draws import draw_count
from tokenrig.workload.media import warm

_Section = Images | Audio | Video
_Placed = list[tuple[float, list[Media]]]  # by position in the text

_FILE_FORMATS: dict[str, Literal["png", "jpeg", "mp4"]] = {
    "png": "png",
    "jpeg": "jpeg",
    "mp4": "mp4",
    "png_frames": "png",
    "jpeg_frames": "jpeg",
}

_MOST_REQUEST_BYTES = 512 << 20
_BYTES_PER_PIXEL = {"png": 1.5, "jpeg": 0.15, "mp4": 0.02}
_WAV_BYTES_PER_S = 32_000
_LEAST_FILE_BYTES = 1024
_COUNTS_SAMPLED = 20


def with_media(source: Source, traffic: Traffic, seed: int, scope: str = "") -> Source:
    """`scope` keeps apart the media of a mix's members."""
    given: tuple[_Section | None, ...] = traffic.images, traffic.video, traffic.audio
    sections = sorted(filter(None, given), key=lambda section: section.position)
    if not sections:
        return source
    calls = source.conversation(0, 0)
    turns = len(list(_questions(calls[-1].messages, len(calls) - 1)))
    size = sum(_turn_bytes(section, seed) * (1 if section.shared else turns) for section in sections)
    if size > _MOST_REQUEST_BYTES:
        raise TokenrigError(
            f"workload: a request would hold about {size / 2**20:,.0f} MiB of media, over the limit of "
            f"{_MOST_REQUEST_BYTES >> 20} MiB; use fewer or smaller items, or fewer turns"
        )
    return _WithMedia(source, sections, seed, scope)


def _turn_bytes(section: _Section, seed: int) -> float:
    """Roughly the most that this section adds to a turn, found without encoding anything."""
    count = max(draw_count(section.count, seed, "size", index) for index in range(_COUNTS_SAMPLED))
    if isinstance(section, Audio):
        return count * section.seconds * _WAV_BYTES_PER_S
    pixels = max(width * height for width, height in map(sides, section.size))
    frames = section.frames if isinstance(section, Video) else 1
    return count * frames * max(_LEAST_FILE_BYTES, pixels * _BYTES_PER_PIXEL[_FILE_FORMATS[section.format]])


def _shapes(section: _Section) -> list[Media]:
    if isinstance(section, Audio):
        return [Media("", "wav", seconds=section.seconds)]
    frames = section.frames if isinstance(section, Video) and section.format == "mp4" else 0
    return [Media("", _FILE_FORMATS[section.format], *sides(size), frames) for size in section.size]


class _WithMedia(Source):
    def __init__(self, source: Source, sections: list[_Section], seed: int, scope: str) -> None:
        self._source, self._seed, self._scope = source, seed, scope
        self._sections = [(section, _shapes(section)) for section in sections]
        self.most_calls, self.size, self.timed = source.most_calls, source.size, source.timed
        self.cold = source.cold and not any(section.shared for section in sections)
        self.longest = source.longest

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker unpickles its source before the clock starts, which is the time for slow encoding."""
        vars(self).update(state)
        warm(shape for _, shapes in self._sections for shape in shapes)

    def times(self) -> Iterator[float]:
        return self._source.times()

    def conversation(self, stage: int, index: int) -> Conversation:
        calls = self._source.conversation(stage, index)
        by_turn = [self._draw(False, f"{stage}/{index}/{turn}", f"turn {turn}", index) for turn in range(len(calls))]
        plain = log = list[Message | ReplyTo]()
        # From the end, since a log belongs to the last turn that uses it.
        for turn, call in reversed(list(enumerate(calls))):
            if isinstance(history := call.messages, History):
                if history.log is not plain:
                    plain, log = history.log, _with_own(history.log, turn, by_turn)
                asks = (at + 1 for at in range(history.start, history.end) if _is_question(log[at]))
                rest = next(asks, history.start)
                opening = self._with_shared([*history.opening, *log[history.start : rest]])
                call.messages = History(opening, log, rest, history.end)
            else:
                call.messages = self._with_shared(_with_own(call.messages, turn, by_turn))
        return calls

    def _with_shared(self, messages: list[Message | ReplyTo]) -> tuple[Message | ReplyTo, ...]:
        """Chat templates seldom take media in a system message, so it opens the first user message."""
        first = messages[0] if messages else None
        prefix = first.parts[0] if isinstance(first, Message) and first.role == "system" and first.parts else None
        group = prefix.key if isinstance(prefix, Filler) and "prefix/" in prefix.key else ""
        items = [item for _, items in self._draw(True, f"shared/{group}", f"group {group}", 0) for item in items]
        for at, message in enumerate(messages):
            if _is_question(message):
                messages[at] = replace(message, parts=(*items, *message.parts))
                break
        return tuple(messages)

    def _draw(self, shared: bool, key: str, what: str, index: int) -> _Placed:
        placed = []
        for section, choices in self._sections:
            if section.shared != shared:
                continue
            kind = type(section).__name__
            weights = (1.0,) if isinstance(section, Audio) else tuple(section.size.values())
            sizes = Mix(tuple(range(len(choices))), weights)
            files = section.frames if isinstance(section, Video) and section.format != "mp4" else 1
            items = []
            for item in range(draw_count(section.count, self._seed, f"{kind} in {what}", index)):
                shape = choices[draw_count(sizes, self._seed, f"{kind} {item} in {what}", index)]
                items += [replace(shape, key=f"{self._scope}{key}/{kind}/{item}/{file}") for file in range(files)]
            if items:
                placed.append((section.position, items))
        return placed


def _is_question(message: Message | ReplyTo) -> TypeGuard[Message]:
    return isinstance(message, Message) and message.role == "user"


def _with_own(messages: Iterable[Message | ReplyTo], turn: int, by_turn: list[_Placed]) -> list[Message | ReplyTo]:
    """The messages up to `turn`, each turn's question with that turn's media."""
    changed = list(messages)
    for at, message, its_turn in _questions(messages, turn):
        # In the last part, since those before it may be shared on purpose.
        parts = message.parts or ("",)
        changed[at] = replace(message, parts=(*parts[:-1], *_spliced(parts[-1], by_turn[its_turn])))
    return changed


def _questions(messages: Iterable[Message | ReplyTo], turn: int) -> Iterator[tuple[int, Message, int]]:
    """The user message that each turn ended with: its place, itself, and the turn."""
    asked = None
    for at, message in enumerate(messages):
        if isinstance(message, ReplyTo):
            if asked:
                yield *asked, message.call
            asked = None
        elif message.role == "user":
            asked = at, message
    if asked:
        yield *asked, turn


def _spliced(part: Part, placed: _Placed) -> list[Part]:
    parts: list[Part] = []
    done = 0.0
    for position, items in placed:
        parts += *_between(part, done, position), *items
        done = position
    return parts + _between(part, done, 1.0) if placed else [part]


def _between(part: Part, start: float, end: float) -> list[Part]:
    """The stretch of a part between two positions; nothing if that is empty."""
    if isinstance(part, str):
        text = part[round(start * len(part)) : round(end * len(part))]
        return [text] if text else []
    if isinstance(part, Filler):
        skipped = round(start * part.tokens)
        tokens = round(end * part.tokens) - skipped
        return [Filler(f"{part.key}@{skipped}" if skipped else part.key, tokens)] if tokens else []
    return [part] if start < end == 1 else []
