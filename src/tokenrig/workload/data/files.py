"""Finding the files that a plan names, on disk or on the Hugging Face hub."""

import os
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tokenrig.errors import TokenrigError
from tokenrig.plan.data import HUB_SCHEME, Data

HUB_TIMEOUT_S = 10.0
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet)(\.gz)?$", re.IGNORECASE)
_NOT_DATA = re.compile(r"(^|/)(\.|dataset_(infos?|dict)\.json$|(readme|license|requirements)\.txt$)", re.IGNORECASE)
_SPLITS = ("train", "test", "validation")


def data_files(data: Data, notify: Callable[[str], None]) -> Iterator[tuple[str, Path]]:
    """Each file's name for messages, and its place. A hub file is downloaded only when its turn comes."""
    if data.hub:
        return _hub_files(data.hub, data, notify)
    return iter([(str(file), file) for name in data.path or () for file in _local_files(name)])


def _is_data(name: str) -> bool:
    return bool(_DATA_FILE.search(name)) and not _NOT_DATA.search(name)


def _names_under(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def _local_files(name: str) -> list[Path]:
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        raise TokenrigError(f"data file {name!r} does not exist; check the path, or write hf://NAME for a hub data set")
    if not path.is_dir():
        return [path]
    if files := [path / inner for inner in _names_under(path) if _is_data(inner)]:
        return files
    raise TokenrigError(f"{name}: holds no .json, .jsonl, .csv, .tsv, .txt or .parquet file; name the file itself")


def _hub_files(repository: str, data: Data, notify: Callable[[str], None]) -> Iterator[tuple[str, Path]]:
    import huggingface_hub as hub

    try:
        info = hub.HfApi().dataset_info(repository, revision=data.revision, timeout=HUB_TIMEOUT_S)
    except Exception as error:  # The type of a network error depends on the hub's version.
        try:
            folder = Path(
                hub.snapshot_download(repository, repo_type="dataset", revision=data.revision, local_files_only=True)
            )
        except Exception:
            raise _hub_error(repository, error) from None
        notify(f"The hub did not answer, so only the cached files of {repository} are read")
        for name in _choose(repository, _names_under(folder), [], data):
            yield f"{HUB_SCHEME}{repository}/{name}", folder / name
        return
    names = sorted(sibling.rfilename for sibling in info.siblings or ())
    for name in _choose(repository, names, (info.card_data and info.card_data.get("configs")) or [], data):
        notify(f"Fetching {name} of {repository}")
        try:
            file = hub.hf_hub_download(repository, name, repo_type="dataset", revision=data.revision)
        except Exception as error:
            raise _hub_error(repository, error) from None
        yield f"{HUB_SCHEME}{repository}/{name}", Path(file)


def _choose(repository: str, names: list[str], configs: Any, data: Data) -> list[str]:
    """By `files`, else by the configs of the data set's card, else by the words in the files' paths."""
    usable = [name for name in names if _is_data(name)]
    if data.files:
        if missing := [pattern for pattern in data.files if not _matching(names, [pattern])]:
            raise _no_match(repository, f"file {missing[0]}", usable)
        return _matching(names, data.files)
    if cards := {str(card.get("config_name", "default")): card for card in configs if isinstance(card, dict)}:
        default = next((name for name, card in cards.items() if card.get("default") or len(cards) == 1), "default")
        if not (card := cards.get(data.config or default)):
            raise _no_match(repository, f"config {data.config or default}", list(cards))
        entries = [entry if isinstance(entry, dict) else {"path": entry} for entry in _list(card.get("data_files"))]
        if splits := list(dict.fromkeys(str(entry.get("split", "train")) for entry in entries)):
            split = data.split or ("train" if "train" in splits else splits[0])
            paths = [path for e in entries if e.get("split", "train") == split for path in _list(e.get("path"))]
            if chosen := _matching(usable, paths):
                return chosen
            raise _no_match(repository, f"split {split}", splits)
    chosen = [name for name in usable if not data.config or _mentions(name, data.config)]
    wanted = data.split or next((split for split in _SPLITS if any(_mentions(name, split) for name in chosen)), None)
    if wanted != "train" or any(_mentions(name, split) for name in chosen for split in _SPLITS):
        chosen = [name for name in chosen if not wanted or _mentions(name, wanted)]
    if not chosen:
        choice = " and ".join(filter(None, (data.config, data.split)))
        raise _no_match(repository, "Parquet, JSON, CSV or text file" + (choice and f" for {choice}"), names)
    return chosen


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _matching(names: list[str], patterns: list[Any]) -> list[str]:
    return [name for name in names if any(fnmatch(name, str(pattern).replace("**/", "*")) for pattern in patterns)]


def _mentions(name: str, word: str) -> bool:
    return re.search(rf"(^|[-_./]){re.escape(word)}[-_./\d]", name) is not None


def _no_match(repository: str, wanted: str, known: list[str]) -> TokenrigError:
    some = ", ".join(known[:8]) + (", ..." if len(known) > 8 else "")
    return TokenrigError(
        f"data set {repository!r} has no {wanted}; it has {some or 'none'}: set data.config, data.split or data.files"
    )


def _hub_error(repository: str, error: Exception) -> TokenrigError:
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.HFValidationError):
        cause = "is not a hub name: write owner/name, and choose files with data.files"
    elif isinstance(error, errors.GatedRepoError):
        cause = "is gated: accept its terms on the hub and set HF_TOKEN"
    elif isinstance(error, errors.OfflineModeIsEnabled):
        cause = "is not cached and the hub is turned off: unset HF_HUB_OFFLINE"
    elif status in (401, 404):
        cause = "was not found on the hub: check the name and revision (a private one needs HF_TOKEN)"
    else:
        detail = f"HTTP {status}" if status else type(error).__name__
        cause = f"could not be downloaded ({detail}): check the network and HF_ENDPOINT"
    return TokenrigError(f"data set {repository!r} {cause}, or give --data a local file")
