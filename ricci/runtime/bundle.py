"""Bundles: a ZIP file with a module's PTX, machine code and signatures. docs/reference/bundles.md has the format."""

from __future__ import annotations

import dataclasses
import io
import json
import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ricci._base import files
from ricci._base.wording import describe, printable
from ricci.errors import ArgumentError, PtxError
from ricci.ptx import limits, source
from ricci.ptx.image import Entry, Image
from ricci.runtime import typed_entries
from ricci.runtime.typed_entries import TypedEntry

MAGIC = b"PK\x03\x04"
VERSION = 1
MAX_TARGETS = 64

_FORMAT, _MANIFEST = "ricci-bundle", "manifest.json"
_MAX_MANIFEST_BYTES = 64 << 20
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, KeyError, TypeError)


class Variant(NamedTuple):
    """The code for one target."""

    image: Image
    machine_code: Image | None
    names: dict[str, str]  # the symbol for each instantiation, as it was asked for

    @property
    def target(self) -> str:
        return (*self.image.ptx_targets, *self.image.cubin_targets, "")[0]


class Bundle(NamedTuple):
    variants: Sequence[Variant]
    log: str


def require_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise ArgumentError(f"Expected the path of a file to write, such as 'kernels.ricci'; got {describe(path)}.")
    files.require_writable(target := Path(os.fsdecode(path)))
    return target


def write(path: Path, bundle: Bundle) -> None:
    members: dict[str, bytes] = {}
    targets: list[dict[str, Any]] = []
    for variant in bundle.variants:
        target: dict[str, Any] = {}
        for key, image in ("code", variant.image), ("machine_code", variant.machine_code):
            if image is not None:
                name = f"{variant.target}.{image.format.lower()}"
                target[key] = f"{len(targets)}-{name}" if name in members else name  # a cubin hides the a of sm_90a
                members[target[key]] = image.data
        typed = [each for each in (variant.image.entries or {}).values() if isinstance(each, TypedEntry)]
        target["kernels"] = {each.name: each.failure or typed_entries.to_json(each) for each in typed}
        targets.append(target | {"names": variant.names})
    manifest = {"format": _FORMAT, "version": VERSION, "targets": targets, "log": bundle.log}
    members = {_MANIFEST: json.dumps(manifest, indent=1).encode(), **members}
    _check_sizes({name: len(data) for name, data in members.items()}, str(path))
    try:
        with files.replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
            for name, data in members.items():
                # With no date in it, the same code gives the same file.
                member = zipfile.ZipInfo(name)
                member.external_attr = 0o644 << 16
                archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    except OSError as error:
        raise ArgumentError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from None


def read(data: bytes, name: str) -> Bundle:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return _read(archive, name)
    except ArgumentError:
        raise
    except _Refused as refusal:
        raise _error(f"{name} {refusal}") from None
    except _DAMAGE as error:
        reason = printable(f"it lacks {error}" if type(error) is KeyError else str(error) or "it is cut short")[
            :300
        ].rstrip(".")
        raise _error(f"{name} is a damaged bundle: {reason}. Build or copy it again, in binary mode.") from None


class _Refused(Exception):
    pass


def _error(message: str) -> PtxError:
    return PtxError(message, 200, "CUDA_ERROR_INVALID_IMAGE")


def _check_sizes(sizes: dict[str, int], name: str) -> None:
    limits.check_size(sum(sizes.values()), f"{name}, unpacked,")
    if sizes.get(_MANIFEST, 0) > _MAX_MANIFEST_BYTES:
        raise ArgumentError(f"The manifest of {name} is over the limit of {_MAX_MANIFEST_BYTES:,} bytes. Split it.")


def _read(archive: zipfile.ZipFile, name: str) -> Bundle:
    unread = {each.filename: each for each in archive.infolist()}
    _check_sizes({path: each.file_size for path, each in unread.items()}, name)

    def take(path: str) -> bytes:
        """Reads no member twice, and none past its stated size, so that the limit holds."""
        member = unread.pop(path)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{path} is neither stored nor deflated")
        with archive.open(member) as stream:
            return stream.read(member.file_size + 1)

    manifest = json.loads(take(_MANIFEST)) if _MANIFEST in unread else None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise _Refused("is a ZIP file, but no bundle. Make one with `ricci build` or module.save.")
    if manifest["version"] > VERSION:
        raise _Refused(
            f"is a bundle of version {manifest['version']}, but this Ricci reads up to {VERSION}. "
            "Update Ricci, or build the bundle with this one."
        )
    if not 0 < len(manifest["targets"]) <= MAX_TARGETS:
        raise ValueError(f"it must have 1 to {MAX_TARGETS} targets")
    variants = []
    for target in manifest["targets"]:
        image = source.from_bytes(take(target["code"]))
        machine_code = source.from_bytes(take(target["machine_code"])) if "machine_code" in target else None
        variants.append(_variant(image, machine_code, dict(target["kernels"]), dict(target["names"])))
    return Bundle(variants, str(manifest.get("log", "")))


def _variant(image: Image, machine_code: Image | None, kernels: dict[str, Any], names: dict[str, str]) -> Variant:
    entries = image.entries or {}
    for symbol, entry in entries.items() if machine_code else ():
        assert machine_code
        other = (machine_code.entries or {}).get(symbol)
        if other is None or [each.size for each in other.parameters] != [each.size for each in entry.parameters]:
            raise ValueError(f"its machine code and its PTX disagree about {symbol}")
    if not all(isinstance(name, str) and symbol in entries for name, symbol in names.items()):
        raise ValueError("it names a kernel that is not there")
    typed = {symbol: _typed(entries[symbol], parameters) for symbol, parameters in kernels.items()}
    return Variant(dataclasses.replace(image, entries=entries | typed) if typed else image, machine_code, names)


def _typed(entry: Entry, parameters: object) -> TypedEntry:
    if isinstance(parameters, str):
        return TypedEntry(**vars(entry), failure=parameters)
    described = typed_entries.from_json(parameters)
    if len(described.types) != len(entry.parameters):
        raise ValueError(f"its manifest and its code disagree about {entry.name}")
    return TypedEntry(**vars(entry), **described._asdict())
