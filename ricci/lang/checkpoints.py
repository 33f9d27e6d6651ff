"""Saves nests of arrays as safetensors files, and reads those of any library."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ricci import dtypes
from ricci._base import files
from ricci._base.lazy import np
from ricci._base.wording import describe, printable
from ricci._core.memory.transfer import find_array
from ricci.errors import ArgumentError, SourceNotFound
from ricci.runtime import host, memory

FORMAT = 1
_KEY = "ricci"  # in the metadata, which holds the format, the nest and each tensor's type and CRC-32 as JSON
_MAX_DEPTH = 100
_SEQUENCES = {"list": list, "tuple": tuple}
_DTYPES = {
    **{element.short.upper(): element.name for element in dtypes.ELEMENTS},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
}
_OTHER_FORMATS = {
    b"version https:": "is only a Git LFS pointer. Fetch the file with `git lfs pull`.",
    b"PK\3\4": "is a zip archive, as from `torch.save`. Load it with its own library, and `save` the result.",
    b"GGUF": "is a GGUF file. Pass the model's .safetensors files.",
}


class _Damaged(Exception):
    """Says how."""


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes a nest of arrays to a safetensors file. A failure leaves the old file as it was.

    Parameters
    ----------
    path : str or path-like
    tree : object
        Any nest of dicts, lists and tuples. It holds arrays of any library, and may hold numbers, strings and None.
        Other libraries see each array under its path, such as ``layers.0.w``.

    Raises
    ------
    ArgumentError
        Something in the nest cannot be saved, or the path cannot be written.
    """
    import safetensors.numpy

    files.require_writable(target := _path(path, "save"))
    if target.suffix == ".json":
        raise ArgumentError(f"`restore` would take {printable(target.name)} for an index. End it in .safetensors.")
    tensors: dict[str, Any] = {}
    nest = _outline(tree, (), tensors)
    checksums = {name: zlib.crc32(array.reshape(-1).view(np.uint8)) for name, array in tensors.items()}
    contents = {"format": FORMAT, "nest": nest, "types": _types(tensors), "crc32": checksums}
    try:
        data = safetensors.numpy.save(tensors, {_KEY: _signed(contents)})
    except safetensors.SafetensorError as error:
        raise ArgumentError(f"safetensors cannot hold this nest: {error}. Convert that array first.") from None
    with files.replacing(target) as stream:
        stream.write(data)


def restore(path: str | os.PathLike[str]) -> Any:
    """Reads a safetensors file onto the current device.

    Parameters
    ----------
    path : str or path-like
        A file, the ``.index.json`` of a sharded model, or a folder that holds one of those.

    Returns
    -------
    object
        The nest that `save` was given, with a `ricci.Array` for each array. For another library's file, it is a dict
        of the arrays by their names.

    Raises
    ------
    ArgumentError
        The file is damaged, or is of a later format.
    SourceNotFound
        It cannot be read.
    """
    source = _path(path, "restore")
    try:
        source = _in_folder(source) if source.is_dir() else source
        return _read_shards(source) if source.suffix == ".json" else _read(source)
    except OSError as error:
        where, reason = printable(str(error.filename or source)), (error.strerror or str(error)).lower()
        raise SourceNotFound(f"Cannot read {where}: {reason}. Pass the path of a .safetensors file.") from None
    except _Damaged as reason:
        message = f"{printable(str(source))} is damaged, or is not of safetensors: {printable(str(reason))[:300]}."
        raise ArgumentError(f"{message} Use another copy of it.") from None


def _path(path: object, function: str) -> Path:
    if not isinstance(path, str | os.PathLike) or isinstance(os.fspath(path), bytes) or "\0" in os.fspath(path):
        raise ArgumentError(
            f"ricci.lang.{function} takes a path first, but got {describe(path)}. Pass a str or a Path."
        )
    return Path(path)


def _types(tensors: Mapping[str, Any]) -> dict[str, str]:
    return {name: f"{array.dtype.name}{list(array.shape)}" for name, array in tensors.items()}


def _signed(contents: dict[str, Any]) -> str:
    return json.dumps(contents | {"signature": zlib.crc32(json.dumps(contents).encode())})


def _outline(value: Any, path: tuple[object, ...], tensors: dict[str, Any]) -> list[Any]:
    """The nest as a kind and its contents, with each array's name in its place."""
    name = ".".join(map(str, path)) or "value"
    if len(path) > _MAX_DEPTH:
        raise ArgumentError(f"The nest is more than {_MAX_DEPTH} deep, or contains itself. Make it flatter.")
    if isinstance(value, Mapping):
        if wrong := [key for key in value if not isinstance(key, str | int)]:
            raise ArgumentError(f"`{name}` has a key that is {describe(wrong[0])}. Use strings or integers.")
        return ["dict", [[key, _outline(part, (*path, key), tensors)] for key, part in value.items()]]
    if isinstance(value, list | tuple):
        parts = [_outline(part, (*path, at), tensors) for at, part in enumerate(value)]
        return ["list" if isinstance(value, list) else "tuple", parts]
    if not isinstance(value, np.generic) and (value is None or isinstance(value, str | int | float)):
        return ["value", value]
    found = find_array(np.asarray(value) if isinstance(value, np.generic) else value, f"`{name}`")
    if found is None:
        raise ArgumentError(f"`{name}` is {describe(value)}, which cannot be saved. Use arrays, numbers and strings.")
    name = name.encode(errors="backslashreplace").decode()
    while name in tensors or name == "__metadata__":  # the keys "a.b", and "a" and then "b", spell the same
        name += "'"
    # An Array's own `numpy` also raises for a wrong index that spoilt it.
    values = value.numpy() if isinstance(value, memory.Array) else host.fetch(found, host.dtype_of(found, name))
    tensors[name] = np.asarray(values, order="C")
    if tensors[name].dtype != np.complex128:
        return ["array", name]
    tensors[name] = tensors[name][..., None].view(np.float64)  # safetensors has no such type
    return ["complex", name]


def _filled(outline: list[Any], arrays: Mapping[str, Any]) -> Any:
    kind, contents = outline
    if kind == "dict":
        return {key: _filled(part, arrays) for key, part in contents}
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_filled(part, arrays) for part in contents)
    if kind == "complex":
        return memory.array(arrays[contents].view(np.complex128)[..., 0])
    return memory.array(arrays[contents]) if kind == "array" else contents


def _in_folder(folder: Path) -> Path:
    found = sorted(folder.glob("*.safetensors.index.json")) or sorted(folder.glob("*.safetensors"))
    if len(found) != 1:
        has = ", ".join(each.name for each in found[:5]) or "no .safetensors file"
        raise SourceNotFound(f"{printable(str(folder))} has {printable(has)}. Pass the path of one file.")
    return found[0]


def _read(path: Path) -> Any:
    tensors, metadata = _tensors(path)
    if _KEY not in metadata:
        return _uploaded(tensors)
    try:
        contents = json.loads(metadata[_KEY])
        if isinstance(version := contents["format"], int) and version > FORMAT:
            raise ArgumentError(f"{path} has format {version}, and this Ricci reads up to {FORMAT}. Upgrade Ricci.")
        del contents["signature"]
        if _signed(contents) != metadata[_KEY]:
            raise ValueError
        if contents.get("types", found := _types(tensors)) != found:
            raise _Damaged("its arrays' names, dtypes or shapes have changed")
        for name, checksum in contents["crc32"].items():
            if zlib.crc32(tensors[name].reshape(-1).view(np.uint8)) != checksum:
                raise _Damaged(f"the bytes of `{name}` have changed")
        return _filled(contents["nest"], tensors)
    except ArgumentError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise _Damaged("its description of the nest has changed") from None


def _read_shards(index: Path) -> dict[str, memory.Array]:
    try:
        shards = {name: index.with_name(shard) for name, shard in json.loads(index.read_bytes())["weight_map"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise _Damaged("it has no `weight_map` of files in its own folder") from None
    arrays: dict[str, memory.Array] = {}
    for shard in dict.fromkeys(shards.values()):
        try:
            arrays |= _uploaded({name: x for name, x in _tensors(shard)[0].items() if shards.get(name) == shard})
        except _Damaged as reason:
            raise _Damaged(f"in {shard.name}, {reason}") from None
    if missing := [name for name in shards if name not in arrays]:
        raise _Damaged(f"{shards[missing[0]].name} lacks `{missing[0]}`")
    return {name: arrays[name] for name in shards}


def _tensors(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """It takes bytes from the library, whose NumPy reader knows no 8-bit floats."""
    import safetensors

    if path.exists() and not path.is_file():  # reading a pipe could wait for ever
        raise _Damaged("it is not a file")
    data = path.read_bytes()
    try:
        entries = sorted(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        if known := [text for start, text in _OTHER_FORMATS.items() if data.startswith(start)]:
            raise ArgumentError(f"{printable(str(path))} {known[0]}") from None
        raise _Damaged(error) from None
    tensors = {}
    for name, entry in entries:
        if entry["dtype"] not in _DTYPES:
            raise ArgumentError(
                f"`{printable(name)}` in {path} is {entry['dtype']}, which an Array cannot hold. Convert it first."
            )
        values = np.frombuffer(entry["data"], dtypes.to_numpy(_DTYPES[entry["dtype"]]))
        try:
            tensors[name] = values.reshape(entry["shape"])
        except ValueError:
            raise _Damaged(f"`{name}` has a shape that no array can have") from None
    # From the same bytes, since another process may replace the file meanwhile.
    return tensors, json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}


def _uploaded(tensors: Mapping[str, Any]) -> dict[str, memory.Array]:
    return {name: memory.array(values) for name, values in tensors.items()}
