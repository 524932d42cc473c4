"""A job packed with the files that it names, for machines that share no disk with this one."""

import io
import pickle
from pathlib import Path
from typing import Any

from tokenrig.load.messages import Job
from tokenrig.workload.tokenizer import Tokenizer, load_tokenizer

# A model's folder also holds its weights, which no tokenizer reads.
_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".ckpt"}


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.files: dict[str, Path] = {}
        self._names: dict[Path, str] = {}

    def persistent_id(self, value: object) -> tuple[str, bool | None] | None:
        if isinstance(value, Tokenizer):
            return self._add(value.location()), value.trusted
        return (self._add(value), None) if isinstance(value, Path) and value.is_file() else None

    def _add(self, path: Path) -> str:
        name = self._names.setdefault(path, f"file{len(self._names)}")
        if path.is_dir():
            inside = (file for file in path.iterdir() if file.is_file() and file.suffix not in _WEIGHTS)
            self.files |= {f"{name}/{file.name}": file.absolute() for file in inside}
        else:
            self.files[name] = path.absolute()
        return name


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: bytes, folder: Path) -> None:
        super().__init__(io.BytesIO(packed))
        self._folder = folder

    def persistent_load(self, saved: Any) -> Path | Tokenizer:
        path: Path = self._folder / saved[0]
        return path if saved[1] is None else load_tokenizer(str(path), trust_remote_code=saved[1])


def pack(job: Job) -> tuple[bytes, dict[str, Path]]:
    """The job, and the files that `unpack` must find under those names."""
    packed = io.BytesIO()
    packer = _Packer(packed)
    packer.dump(job)
    return packed.getvalue(), packer.files


def unpack(packed: bytes, folder: Path) -> Job:
    job: Job = _Unpacker(packed, folder).load()
    return job
