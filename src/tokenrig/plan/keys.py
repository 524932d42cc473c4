"""Asking the schema what belongs at a place in a plan."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from tokenrig.plan.yaml_file import Location


@dataclass(frozen=True)
class KeysLike:
    """Marks a free mapping whose keys are read and explained as those of this section."""

    section: type[BaseModel]


def bare(annotation: Any) -> Any:
    """The type without its constraints and its `| None`."""
    origin, arguments = get_origin(annotation), [a for a in get_args(annotation) if a is not NoneType]
    if origin is Annotated or (origin in (Union, UnionType) and len(arguments) == 1):
        return bare(arguments[0])
    return annotation


def fields_of(kind: Any) -> dict[str, Any]:
    """A section's keys and their types; nothing for any other type."""
    if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel):
        return {name: _type_of(field) for name, field in kind.model_fields.items()}
    return {}


def _type_of(field: FieldInfo) -> Any:
    return next((mark.section for mark in field.metadata if isinstance(mark, KeysLike)), bare(field.annotation))


def type_at(kind: Any, location: Location) -> Any:
    """The type that belongs there, or None where the schema does not say."""
    for key in location:
        if isinstance(key, int) and get_origin(kind) in (Union, UnionType):
            kind = next((each for each in get_args(kind) if get_origin(each) is list), None)
        kind = bare(get_args(kind)[-1]) if get_origin(kind) in (list, dict) else fields_of(kind).get(str(key))
    return kind


def all_keys(kind: Any) -> Iterator[tuple[str, ...]]:
    """The location of every key that is not inside a list."""
    for name, inner in fields_of(kind).items():
        yield (name,)
        yield from ((name, *rest) for rest in all_keys(inner))
