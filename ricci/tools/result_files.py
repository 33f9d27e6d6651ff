"""Prints the result of `ricci run`, or saves it in a form that `argument_files` reads back."""

from __future__ import annotations

import types
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from ricci._base import console, files
from ricci._base.wording import printable
from ricci.errors import ArgumentError
from ricci.lang.checker.types import Opaque, Tensor, Type
from ricci.runtime.memory import Array

SINGLE_RESULT = "result"  # the name in an .npz of a result that is one array


def check_output(path: Path, result: Type) -> None:
    suffix = path.suffix.lower()
    if suffix != ".npz" and not (suffix == ".npy" and isinstance(result, Tensor | Opaque)):
        choices = ".npy or .npz" if isinstance(result, Tensor) else ".npz"
        raise ArgumentError(f"Cannot write {result} to {path}. Name a {choices} file.")
    files.require_writable(path)


def _named_arrays(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Array):
        array = value.numpy()
        # NumPy would save bfloat16 as raw bytes.
        yield ".".join(path) or SINGLE_RESULT, array.astype(np.float32) if array.dtype == bfloat16 else array
        return
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _named_arrays(part, (*path, str(key)))


def write(result: Any, path: Path | None) -> None:
    arrays = dict(_named_arrays(result))
    if path is None:
        for name, array in arrays.items():
            line = f"{printable(name)}: {array.dtype}{list(array.shape) or ''} = {array}"
            console.print_result(line.replace(" = [[", " =\n[["))
        return
    is_single = path.suffix.lower() == ".npy"
    if is_single and not isinstance(result, Array):
        raise ArgumentError(f"The result has several parts, which {path} cannot hold. Name an .npz file.")
    try:
        with files.replacing(path) as stream:
            if is_single:
                # Given a real file, NumPy writes it from C, which cannot use a pipe and loses the cause of a failure.
                np.save(types.SimpleNamespace(write=stream.write), arrays[SINGLE_RESULT])
                return
            # np.savez would take a field called `file` for its own argument.
            with zipfile.ZipFile(stream, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
    except OSError as error:
        raise ArgumentError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
