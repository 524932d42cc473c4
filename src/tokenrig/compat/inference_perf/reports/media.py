"""The images, videos and sounds in a request's body."""

import json
import wave
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from io import BytesIO
from typing import Any

Figures = dict[str, float]
Media = Mapping[str, list[Figures]]

FIGURES = {
    "image": ("pixels", "bytes", "aspect_ratio"),
    "video": ("frames", "pixels", "bytes", "aspect_ratio"),
    "audio": ("seconds", "bytes"),
}
_PARTS = {"image_url": "image", "video_url": "video", "input_audio": "audio"}
_NONE: Media = {}


def media_in(body: str) -> Media:
    """By kind, the figures of each. One that is linked to, or cannot be read, is counted but lacks figures."""
    if not any(f'"{part}"' in body for part in _PARTS):
        return _NONE
    found: dict[str, list[Figures]] = {}
    with suppress(ValueError, TypeError, AttributeError):  # recorded messages may have any shape
        for message in json.loads(body).get("messages", ()):
            for part in message["content"] if isinstance(message.get("content"), list) else ():
                if kind := _PARTS.get(part.get("type")):
                    found.setdefault(kind, []).append(_figures(kind, part.get(part["type"])))
    return found


def _figures(kind: str, source: Any) -> Figures:
    figures: Figures = {}
    with suppress(Exception):  # the decoders raise many kinds, and video's is an extra
        data = b64decode(source["data"] if kind == "audio" else source["url"].split(";base64,", 1)[1])
        figures["bytes"] = len(data)
        figures |= {"image": _image, "video": _video, "audio": _audio}[kind](BytesIO(data))
    return figures


def _shape(width: int, height: int) -> Figures:
    return {"pixels": width * height, "aspect_ratio": width / height}


def _image(file: BytesIO) -> Figures:
    from PIL import Image

    with Image.open(file, formats=("PNG", "JPEG", "WEBP", "GIF")) as image:
        return _shape(*image.size)


def _video(file: BytesIO) -> Figures:
    import av

    with av.open(file, "r", format="mp4") as container:
        stream = container.streams.video[0]
        return _shape(stream.width, stream.height) | {"frames": stream.frames}


def _audio(file: BytesIO) -> Figures:
    with wave.open(file) as sound:
        return {"seconds": sound.getnframes() / sound.getframerate()}
