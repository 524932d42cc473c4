"""Adds pictures, sounds and films to the conversations of any source."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, Protocol

from tokenrig.plan.distribution import Mix
from tokenrig.plan.media import Audio, Images, Video, sides
from tokenrig.workload.conversation import Call, Conversation, Filler, Media, Message, Part, ReplyTo, Source
from tokenrig.workload.draws import draw_count

_Section = Images | Audio | Video
_Placed = list[tuple[float, list[Media]]]  # by position in the text

_FILE_FORMATS: dict[str, Literal["png", "jpeg", "mp4"]] = {
    "png": "png",
    "jpeg": "jpeg",
    "mp4": "mp4",
    "png_frames": "png",
    "jpeg_frames": "jpeg",
}


class MediaPlan(Protocol):
    @property
    def images(self) -> Images | None: ...
    @property
    def audio(self) -> Audio | None: ...
    @property
    def video(self) -> Video | None: ...


def with_media(source: Source, traffic: MediaPlan, seed: int) -> Source:
    sections = _sections(traffic)
    return _WithMedia(source, sections, seed) if sections else source


def shapes(traffic: MediaPlan) -> list[Media]:
    """Every kind of file that the plan can send, for `media.warm`."""
    return [shape for section in _sections(traffic) for shape in _shapes(section)]


def _sections(traffic: MediaPlan) -> list[_Section]:
    return sorted(filter(None, (traffic.images, traffic.video, traffic.audio)), key=lambda section: section.position)


def _shapes(section: _Section) -> list[Media]:
    if isinstance(section, Audio):
        return [Media("", "wav", seconds=section.seconds)]
    frames = section.frames if isinstance(section, Video) and section.format == "mp4" else 0
    return [Media("", _FILE_FORMATS[section.format], *sides(size), frames) for size in section.size]


class _WithMedia(Source):
    def __init__(self, source: Source, sections: list[_Section], seed: int) -> None:
        self._source, self._seed = source, seed
        self._sections = [(section, _shapes(section)) for section in sections]
        self.most_calls, self.size, self.timed = source.most_calls, source.size, source.timed
        self.cold, self.longest = source.cold, source.longest

    def times(self) -> Iterator[float]:
        return self._source.times()

    def conversation(self, stage: int, index: int) -> Conversation:
        calls = self._source.conversation(stage, index)
        by_turn = [self._draw(False, f"{stage}/{index}/{turn}", f"turn {turn}", index) for turn in range(len(calls))]
        for turn, call in enumerate(calls):
            messages = list(call.messages)
            for at, message, its_turn in _questions(call, turn):
                # In the last part, so that nothing comes before a shared prefix in the same message.
                parts = message.parts or ("",)
                messages[at] = replace(message, parts=(*parts[:-1], *_spliced(parts[-1], by_turn[its_turn])))
            self._add_shared(messages)
            call.messages = tuple(messages)
        return calls

    def _add_shared(self, messages: list[Message | ReplyTo]) -> None:
        """The prompt's first part is taken to be the shared prefix, and so names the media."""
        first = messages[0] if messages else None
        if not (isinstance(first, Message) and first.parts):
            return
        group = first.parts[0].key if isinstance(first.parts[0], Filler) else ""
        if not (placed := self._draw(True, f"shared/{group}", f"group {group}", 0)):
            return
        if first.role == "user":
            messages[0] = replace(first, parts=(*_spliced(first.parts[0], placed), *first.parts[1:]))
            return
        # Chat templates seldom take media in a system message, so it comes straight after.
        for at, message in enumerate(messages):
            if isinstance(message, Message) and message.role == "user":
                messages[at] = replace(message, parts=(*_spliced("", placed), *message.parts))
                return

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
                items += [replace(shape, key=f"{key}/{kind}/{item}/{file}") for file in range(files)]
            if items:
                placed.append((section.position, items))
        return placed


def _questions(call: Call, turn: int) -> Iterator[tuple[int, Message, int]]:
    """The user message that each turn ended with: its place, itself, and the turn."""
    asked = None
    for at, message in enumerate(call.messages):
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
