"""The JSON file that keeps a function's choices for later runs. Any number of processes may share one."""

from __future__ import annotations

import json
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from ricci._base import files
from ricci._base.wording import callers_level
from ricci.errors import ArgumentError

FORMAT, VERSION = "ricci.tune", 1
_PATIENCE_SECONDS = 60


class Key(NamedTuple):
    function: str
    gpu: str
    code: str
    shapes: str


def find(path: Path, key: Key) -> dict[str, Any] | None:
    """The entry, which has the key's fields, the `choice` and the `candidates`."""
    return _find(_read(path), key)


def add(path: Path, key: Key, entry: dict[str, Any]) -> dict[str, Any]:
    """Returns the entry that the table has afterwards. The first to be added stays, so that all ranks use one."""
    entry = key._asdict() | entry
    try:
        with filelock.FileLock(f"{os.path.realpath(path)}.lock", timeout=_PATIENCE_SECONDS):
            entries = _read(path)
            if earlier := _find(entries, key):
                return earlier
            with files.replacing(path) as file:
                table = {"format": FORMAT, "version": VERSION, "entries": [*entries, entry]}
                file.write(json.dumps(table, indent=1).encode() + b"\n")
    except OSError as error:
        message = (
            f"The choice for {key.function} is not saved, since {path} cannot be written: {error.strerror or error}."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=callers_level())
    return entry


def _find(entries: list[dict[str, Any]], key: Key) -> dict[str, Any] | None:
    return next((each for each in entries if all(each[field] == value for field, value in key._asdict().items())), None)


def _read(path: Path) -> list[dict[str, Any]]:
    remedy = "Delete it to tune again, or choose another table=."
    try:
        stored = path.read_bytes()
        table = json.loads(stored) if stored.strip() else {"format": FORMAT, "version": VERSION, "entries": []}
    except FileNotFoundError:
        return []
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or f"it is not JSON ({error})"
        raise ArgumentError(f"Cannot read the tuning table {path}: {reason}. {remedy}") from None
    if not isinstance(table, dict) or table.get("format") != FORMAT:
        raise ArgumentError(f"{path} is not a tuning table. Choose another table=.")
    if table.get("version") != VERSION:
        raise ArgumentError(
            f"The tuning table {path} has version {table.get('version')!r:.20}, and this Ricci reads {VERSION}. "
            "Update Ricci, or choose another table=."
        )
    entries = table.get("entries")
    if not isinstance(entries, list) or not all(map(_is_entry, entries)):
        raise ArgumentError(f"The tuning table {path} has a damaged entry. {remedy}")
    return entries


def _is_entry(entry: Any) -> bool:
    kinds = dict.fromkeys(Key._fields, str) | {"choice": str, "candidates": dict}
    has_fields = isinstance(entry, dict) and all(isinstance(entry.get(name), kind) for name, kind in kinds.items())
    return has_fields and all(isinstance(each, int | float | str) for each in entry["candidates"].values())
