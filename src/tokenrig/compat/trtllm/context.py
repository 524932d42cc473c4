"""What a translation knows beyond the file: where models are, and what it must tell the user."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tokenrig.errors import TokenrigError
from tokenrig.plan.yaml_file import key_label, read_document


@dataclass
class Context:
    path: Path
    models: Mapping[str, str]
    models_root: str | None
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes[-100:]:
            self.notes.append(text)

    def unused(self, section: str, keys: Iterable[str]) -> None:
        if names := ", ".join(map(key_label, keys)):
            self.note(f"not used{f' in {section}' if section else ''}: {names}")

    def error(self, problem: str) -> TokenrigError:
        return TokenrigError(f"{self.path}: {problem}")

    def model(self, alias: str) -> str:
        found = self.under_root(self.models.get(alias, alias), must_exist=alias not in self.models)
        if found == alias and alias not in self.models:
            self.note(f"model {alias}: is used as written; if it is an alias, give --model-map {alias}=PATH")
        return found

    def under_root(self, name: str, must_exist: bool = False) -> str:
        """A name that is not under the root stays as it is if it may be a hub name, or is a file here."""
        if not self.models_root:
            return os.path.abspath(name) if os.path.exists(name) else name
        path = os.path.join(self.models_root, name)
        if os.path.exists(path):
            return path
        return os.path.abspath(name) if os.path.exists(name) else name if must_exist else path

    def in_repository(self, name: str) -> Path | None:
        """The repository is some folder above the file, or the working directory."""
        places = (folder / name for folder in (*self.path.absolute().parents, Path.cwd()))
        return next((place for place in places if os.path.isfile(place)), None)


def read_model_map(entries: Iterable[str]) -> dict[str, str]:
    """Each entry is ALIAS=PATH, or a YAML file of `alias: path` lines."""
    models: dict[str, str] = {}
    for entry in entries:
        alias, equals, path = entry.partition("=")
        if equals and not os.path.isfile(entry):
            given = {alias: path}
        else:
            given = read_document(Path(os.path.expanduser(entry))).data
        if not (isinstance(given, dict) and all(key and each and isinstance(each, str) for key, each in given.items())):
            raise TokenrigError("--model-map: expected ALIAS=PATH, or a YAML file of `alias: path` lines")
        models |= {alias: os.path.expanduser(path) for alias, path in given.items()}
    return models
