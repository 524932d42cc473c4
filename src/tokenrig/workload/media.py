"""Synthetic pictures, sounds and films.

Encoding one takes far too long for the measuring loop. So each shape is encoded once, and each item is that file with
a small stamp of its own, which changes what is decoded: servers cache by a hash of the pixels or samples.
"""

import hashlib
import io
import math
import struct
import wave
import zlib
from base64 import b64encode
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from msgspec.structs import replace
from PIL import Image, ImageChops

from tokenrig.workload.conversation import Media

SAMPLE_RATE = 16_000
FRAME_RATE = 8
STAMP_BYTES = 48  # 16 pixels, the narrowest picture

_ADLER_BASE = 65521
_BLOCK = 16  # the side of the squares that JPEG and H.264 code
_FIRST_RESTART = b"\xff\xd0"
_START_CODE = b"\0\0\1"

_Stamper = Callable[[bytes], str]  # from a stamp to the file, in base64


def content_part(media: Media, salt: str) -> dict[str, Any]:
    """The item as a part of an OpenAI message."""
    stamp = _noise(f"{len(salt)}:{salt}{media.key}", STAMP_BYTES)
    data = _stamper(replace(media, key=""))(stamp)
    if media.format == "wav":
        return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    kind = "video" if media.format == "mp4" else "image"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": data}}


def warm(shapes: Iterable[Media]) -> None:
    """Encode each shape now, rather than during the first request that has it."""
    for shape in shapes:
        content_part(shape, "")


@cache
def _stamper(shape: Media) -> _Stamper:
    return {"png": _png, "jpeg": _jpeg, "wav": _wav, "mp4": _mp4}[shape.format](shape)


def _noise(key: str, size: int) -> bytes:
    return hashlib.shake_128(key.encode(errors="surrogatepass")).digest(size)


def _patcher(prefix: str, file: bytes) -> Callable[..., str]:
    """Overwrites bytes of the file, given as (offset, bytes) in order, and redoes only their share of the base64."""
    text = b64encode(file).decode()

    def patched(*patches: tuple[int, bytes]) -> str:
        pieces, done = [prefix], 0
        for offset, data in patches:
            first, last = offset // 3, math.ceil((offset + len(data)) / 3)
            window = file[3 * first : offset] + data + file[offset + len(data) : 3 * last]
            pieces += text[4 * done : 4 * first], b64encode(window).decode()
            done = last
        return "".join([*pieces, text[4 * done :]])

    return patched


def _picture(width: int, height: int) -> Image.Image:
    """Smooth colour under a fine grain, which compresses about as well as a photograph."""
    coarse = (width // 12 + 1, height // 12 + 1)
    colour = Image.frombytes("RGB", coarse, _noise("colour", 3 * coarse[0] * coarse[1]))
    grain = Image.frombytes("L", (width, height), _noise("grain", width * height)).point(lambda level: level // 32)
    return ImageChops.add(colour.resize((width, height), Image.Resampling.BILINEAR), grain.convert("RGB"))


def _png(shape: Media) -> _Stamper:
    """The stamp is the first pixels, left uncompressed in a chunk of their own."""
    picture = _picture(shape.width, shape.height)
    left = picture.crop((-1, 0, shape.width - 1, shape.height))
    pixels, row = ImageChops.subtract_modulo(picture, left).tobytes(), 3 * shape.width
    # Filter 1 refers to the pixel on the left, so the stamp changes nothing below its row.
    rest = b"\1".join(pixels[start : start + row] for start in range(0, len(pixels), row))[STAMP_BYTES:]
    rest_sum, rest_size = zlib.adler32(rest), len(rest)
    size = struct.pack(">2I5B", shape.width, shape.height, 8, 2, 0, 0, 0)
    head = b"\x89PNG\r\n\x1a\n" + _chunk(b"IHDR", size)
    stored = b"\x78\x01\0" + struct.pack("<2H", STAMP_BYTES + 1, ~(STAMP_BYTES + 1) & 0xFFFF)

    def ends(stamp: bytes) -> tuple[bytes, bytes]:
        checksum = _adler_of_both(zlib.adler32(b"\1" + stamp), rest_sum, rest_size)
        return _chunk(b"IDAT", stored + b"\1" + stamp), _chunk(b"IDAT", checksum.to_bytes(4))

    opening, closing = ends(bytes(STAMP_BYTES))
    most = head + opening + _chunk(b"IDAT", zlib.compress(rest, 1, wbits=-15))
    patched = _patcher("data:image/png;base64,", most + closing + _chunk(b"IEND", b""))
    offsets = len(head), len(most)
    return lambda stamp: patched(*zip(offsets, ends(stamp), strict=True))


def _chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def _adler_of_both(first: int, second: int, second_size: int) -> int:
    carried = (first & 0xFFFF) - 1
    high = (first >> 16) + (second >> 16) + carried * second_size
    return (high % _ADLER_BASE) << 16 | (carried + (second & 0xFFFF)) % _ADLER_BASE


def _jpeg(shape: Media) -> _Stamper:
    """Restart markers make each row of blocks stand alone, so only the first row is encoded again."""

    def split(picture: Image.Image) -> tuple[bytes, bytes, bytes]:
        file = io.BytesIO()
        picture.save(file, "JPEG", quality=85, subsampling="4:2:0", restart_marker_rows=1)
        data = file.getvalue()
        scan = data.index(b"\xff\xda")
        end = data.index(_FIRST_RESTART if picture.height > _BLOCK else b"\xff\xd9", scan)
        return data[:scan], data[scan:end], data[end:]

    picture = _picture(shape.width, shape.height)
    head, _, tail = split(picture)
    top = picture.crop((0, 0, shape.width, _BLOCK))

    def stamped(stamp: bytes) -> str:
        top.paste(Image.frombytes("L", (8, 6), stamp).resize((_BLOCK, _BLOCK), Image.Resampling.NEAREST))
        return "data:image/jpeg;base64," + b64encode(head + split(top)[1] + tail).decode()

    return stamped


def _wav(shape: Media) -> _Stamper:
    """A steady tone, whose first samples are the stamp."""
    period = struct.pack("<64h", *(round(8000 * math.sin(math.tau * step / 64)) for step in range(64)))
    size = 2 * round(shape.seconds * SAMPLE_RATE)
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        sound.writeframes((period * (size // len(period) + 1))[:size])
    patched, offset = _patcher("", file.getvalue()), len(file.getvalue()) - size
    return lambda stamp: patched((offset, stamp))


def _mp4(shape: Media) -> _Stamper:
    """H.264 of a moving picture. The first frame's top row of blocks is left uncompressed, to take the stamp."""
    import av

    blocks = math.ceil(shape.width / _BLOCK)
    raw_row = _raw_slice(blocks)
    options = {"preset": "ultrafast", "profile": "baseline", "x264-params": f"slice-max-mbs={blocks}:threads=1"}
    picture, file = _picture(shape.width, shape.height), io.BytesIO()
    with av.open(file, "w", format="mp4") as film:
        stream = film.add_stream("libx264", FRAME_RATE, options)
        stream.width, stream.height, stream.pix_fmt = shape.width, shape.height, "yuv420p"
        packets = []
        for number in range(shape.frames):
            moved = ImageChops.offset(picture, 2 * number, 0)
            packets += stream.encode(av.VideoFrame.from_image(moved))  # type: ignore[no-untyped-call]
        first, *later = packets + stream.encode(None)
        units = bytes(first).split(_START_CODE)
        units[next(at for at, unit in enumerate(units) if unit.startswith(raw_row[:1]))] = raw_row
        opening = av.Packet(_START_CODE.join(units))
        for name in ("stream", "pts", "dts", "duration", "time_base", "is_keyframe"):
            setattr(opening, name, getattr(first, name))
        film.mux([opening, *later])
    patched = _patcher("data:video/mp4;base64,", file.getvalue())
    offset = file.getvalue().index(raw_row) + _BLOCK
    return lambda stamp: patched((offset, stamp.replace(b"\0", b"\1")))  # Zeros could spell a start code.


def _raw_slice(blocks: int) -> bytes:
    """The first slice of a key frame, as grey I_PCM blocks, for the parameter sets that x264 writes above."""
    # First block 0, type I, parameter set 0, frame 0, key frame 0, default marking, same quantiser, no deblocking.
    header = "1 0001000 1 0000 1 00 1 010".replace(" ", "")
    pcm = "000011010"

    def padded(bits: str) -> bytes:
        return (int(bits, 2) << -len(bits) % 8).to_bytes(math.ceil(len(bits) / 8))

    samples = b"\x80" * (_BLOCK * _BLOCK * 3 // 2)
    return b"\x65" + padded(header + pcm) + samples + (padded(pcm) + samples) * (blocks - 1) + b"\x80"
