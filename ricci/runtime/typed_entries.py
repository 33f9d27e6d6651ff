"""`TypedEntry`: a kernel's interface as its source has it, and that interface as JSON, for the cache and bundles."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ricci.ptx.image import Entry
from ricci.runtime.cpp_types import CppField, CppType

_T = TypeVar("_T")


@dataclass(frozen=True)
class TypedEntry(Entry):
    """An entry with what the compiler said of its parameters, or with the reason why it gave no types.

    Pickles hold these, so a new field needs a default.
    """

    types: tuple[CppType, ...] = ()
    names: tuple[str, ...] = ()
    defaults: tuple[bytes | None, ...] = ()  # a 16-bit float's is a double
    failure: str = ""


class Described(NamedTuple):
    types: tuple[CppType, ...]
    names: tuple[str, ...]
    defaults: tuple[bytes | None, ...] = ()


def to_json(described: Described | TypedEntry) -> list[dict[str, Any]]:
    nothing = [None] * len(described.types)
    return [
        _without_blanks(name=name, type=_type_to_json(type), default=default and default.hex())
        for type, name, default in zip(
            described.types, described.names or nothing, described.defaults or nothing, strict=True
        )
    ]


def from_json(parameters: object) -> Described:
    """Raises `ValueError` for anything that `to_json` could not have written."""
    listed = _checked(parameters, list)
    return Described(
        tuple(_type_from_json(_item(each, "type", {})) for each in listed),
        tuple(_item(each, "name", "") for each in listed),
        tuple(map(_default_from_json, listed)),
    )


def _type_to_json(type: CppType) -> dict[str, Any]:
    found = _without_blanks(**type._replace(fields=None)._asdict())
    if type.fields is not None:
        found["fields"] = [
            _without_blanks(
                **each._asdict() | {"type": _type_to_json(each.type), "default": each.default and each.default.hex()}
            )
            for each in type.fields
        ]
    return found


def _type_from_json(found: dict[str, Any]) -> CppType:
    size, length = _item(found, "size", 0), _item(found, "length", 0)
    fields = tuple(map(_field_from_json, _item(found, "fields", []))) if "fields" in found else None
    type = CppType(_item(found, "spelling", ""), _item(found, "pointee_bytes", 0), size, fields, length)
    if not type.holds_its_fields:
        raise ValueError(f"a field lies outside {type.spelling}")
    return type


def _field_from_json(found: object) -> CppField:
    offset, bits, shift = (_item(found, key, 0) for key in ("offset", "bits", "shift"))
    type = _type_from_json(_item(found, "type", {}))
    return CppField(_item(found, "name", ""), type, offset, bits, shift, _default_from_json(found))


def _default_from_json(found: object) -> bytes | None:
    return bytes.fromhex(_item(found, "default", "")) or None


def _without_blanks(**items: object) -> dict[str, Any]:
    return {key: value for key, value in items.items() if value}


def _item(found: object, key: str, blank: _T) -> _T:
    return _checked(_checked(found, dict).get(key, blank), type(blank))


def _checked(value: object, kind: type[_T]) -> _T:
    if not isinstance(value, kind) or (isinstance(value, int) and value < 0):
        raise ValueError(f"{value!r:.40} is not the {kind.__name__} that belongs there")
    return value
