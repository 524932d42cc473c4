"""Pictures, sounds and films that a row names by URL or path, or holds itself, as content parts."""

import base64
from pathlib import Path
from typing import Any

from tokenrig.workload.data.cells import BadRow, shown

MAX_FILE_BYTES = 32 << 20
# Only these are read, so that a data file cannot have any other local file sent to a server.
_TYPES = {
    "image": {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".gif": "gif", ".webp": "webp"},
    "audio": {".wav": "wav", ".mp3": "mp3", ".flac": "flac", ".ogg": "ogg"},
    "video": {".mp4": "mp4", ".webm": "webm", ".mov": "quicktime"},
}


def listed(value: Any) -> list[Any]:
    """One value, a list of them, or AIPerf's list of {name, contents}."""
    found: list[Any] = []
    for entry in value if isinstance(value, list) else [value]:
        contents = entry.get("contents", entry) if isinstance(entry, dict) else entry
        found += contents if isinstance(contents, list) else [contents]
    return found


def attachment(kind: str, value: Any, folder: Path) -> dict[str, Any]:
    if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):  # as the hub's Parquet files hold them
        usual = "png" if value["bytes"].startswith(b"\x89PNG") else "jpeg" if kind == "image" else None
        subtype = usual or _TYPES[kind].get(Path(str(value.get("path"))).suffix.lower())
        value = _data_url(kind, subtype or next(iter(_TYPES[kind].values())), value["bytes"])
    if not isinstance(value, str):
        raise BadRow(f"{kind} is {shown(value)}; write a URL, a data URL or a file's path")
    if kind == "audio" and value.startswith(("wav,", "mp3,")):
        value = f"data:audio/{value[:3]};base64,{value[4:]}"
    url = value if value.lower().startswith(("http://", "https://", "data:")) else _from_file(kind, value, folder)
    if url.startswith("data:audio/"):
        subtype, _, encoded = url.removeprefix("data:audio/").partition(";base64,")
        return {"type": "input_audio", "input_audio": {"data": encoded, "format": subtype.replace("mpeg", "mp3")}}
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def _from_file(kind: str, name: str, folder: Path) -> str:
    if not (subtype := _TYPES[kind].get(Path(name).suffix.lower())):
        raise BadRow(f"{kind} is {shown(name)}; write a URL, or a path that ends in {', '.join(_TYPES[kind])}")
    try:
        file = next((file for file in (folder / name, Path(name)) if file.is_file()), None)
        if file is None:
            raise BadRow(f"the {kind} {shown(name)} does not exist; give its path from the data file's folder")
        if file.stat().st_size > MAX_FILE_BYTES:
            raise BadRow(f"the {kind} {shown(name)} is over the limit of {MAX_FILE_BYTES >> 20} MiB; give its URL")
        return _data_url(kind, subtype, file.read_bytes())
    except OSError as error:
        raise BadRow(f"the {kind} {shown(name)} cannot be read ({error.strerror}); check the file") from None


def _data_url(kind: str, subtype: str, content: bytes) -> str:
    return f"data:{kind}/{subtype};base64,{base64.b64encode(content).decode()}"
