"""Pictures, sounds and films to send with the text."""

import re
from importlib.util import find_spec
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tokenrig.plan.distribution import Distribution, Within
from tokenrig.plan.values import Seconds, Section, Whole, not_a_switch

NAMED_SIZES = {"360p": "640x360", "480p": "854x480", "720p": "1280x720", "1080p": "1920x1080", "4k": "3840x2160"}
MIN_SIDE = 16
MAX_SIDE = 4096
MAX_SIZES = 16
MAX_ITEMS = 256
MAX_VIDEO_PIXELS = 1_000_000_000


def sides(size: str) -> tuple[int, int]:
    """The width and the height."""
    size = size.strip().lower()
    match = re.fullmatch(r"([0-9]{1,9}) ?[x\u00d7*] ?([0-9]{1,9})", NAMED_SIZES.get(size, size))
    if not match:
        raise ValueError(f"expected a size such as 512x512, or one of {', '.join(NAMED_SIZES)}")
    if not all(MIN_SIDE <= int(side) <= MAX_SIDE for side in match.groups()):
        raise ValueError(f"each side must be from {MIN_SIDE} to {MAX_SIDE} pixels")
    return int(match[1]), int(match[2])


def _weighted(value: Any) -> Any:
    if isinstance(value, str | int):
        return {str(value): 1}
    return dict.fromkeys(map(str, value), 1) if isinstance(value, list) else value


def _known(sizes: dict[str, float]) -> dict[str, float]:
    for size in sizes:
        sides(size)
    return sizes


Sizes = Annotated[
    dict[str, Annotated[float, Field(gt=0, le=1e9)]],
    Field(min_length=1, max_length=MAX_SIZES),
    BeforeValidator(_weighted, json_schema_input_type=str | list[str] | dict[str, float]),
    AfterValidator(_known),
]


class Items(Section):
    count: Annotated[Distribution, Within(0, MAX_ITEMS)] = 1
    position: Annotated[float, Field(ge=0, le=1), BeforeValidator(not_a_switch)] = 0.0
    shared: bool = False

    @model_validator(mode="before")
    @classmethod
    def _bare_count(cls, value: Any) -> Any:
        return {"count": value} if isinstance(value, int | float | str) else value

    @model_validator(mode="after")
    def _has_a_place(self) -> Self:
        if self.shared and self.position:
            raise ValueError("shared media always comes straight after the prefix; remove position")
        return self


class Images(Items):
    size: Sizes = {"512x512": 1}
    format: Literal["png", "jpeg"] = "png"


class Audio(Items):
    seconds: Annotated[Seconds, Field(ge=0.01, le=600)] = 1.0


class Video(Items):
    size: Sizes = {"512x512": 1}
    frames: Annotated[Whole, Field(ge=1, le=1024)] = 10
    format: Literal["mp4", "png_frames", "jpeg_frames"] = "mp4"

    @model_validator(mode="after")
    def _can_be_made(self) -> Self:
        for width, height in map(sides, self.size):
            if width * height * self.frames > MAX_VIDEO_PIXELS:
                raise ValueError(f"a video can have at most {MAX_VIDEO_PIXELS:,} pixels; use fewer or smaller frames")
            if self.format == "mp4" and (width % 2 or height % 2):
                raise ValueError("mp4 needs an even width and height")
        if self.format == "mp4" and not find_spec("av"):
            raise ValueError("mp4 needs PyAV: run pip install 'tokenrig[video]', or use format: jpeg_frames")
        return self
