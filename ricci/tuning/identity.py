"""What a choice depends on, in words that are the same in every process."""

from __future__ import annotations

import contextlib
import enum
import hashlib
import inspect
import numbers
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from ricci import dtypes
from ricci._base.wording import type_name
from ricci._core.device.device import Device, device
from ricci._core.memory import transfer
from ricci.runtime.kernel import Kernel
from ricci.runtime.module import Module
from ricci.tracing import guards, nests
from ricci.tracing.scalars import Scalar

_SOURCE_LENGTH = 40  # a shorter string is no kernel's text
_CODE_SUFFIXES = (".cu", ".cuh", ".ptx", ".cubin", ".fatbin", ".ricci", ".ri")


def leaves_of(names: Sequence[str], args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """By labels such as `x` and `p['w']`."""
    own = [*names[: len(args)], *(f"argument {at + 1}" for at in range(len(names), len(args)))]
    found: dict[str, Any] = {}
    given = dict(zip(own, args, strict=True)) | dict(sorted(keywords.items()))
    for name, value in ({name: given[name] for name in names if name in given} | given).items():
        leaves: list[Any] = []
        found.update(zip(nests.paths(nests.flatten(value, leaves), name), leaves, strict=True))
    return found


def find_array(value: object, label: str) -> transfer.Found | None:
    return None if isinstance(value, numbers.Number | str) else transfer.find_array(value, label)


def describe(leaves: Mapping[str, Any]) -> tuple[Device, str]:
    """A call's device and its shapes. `_choices.pyx` must tell apart any two calls that this does."""
    words, on = [], None
    for label, value in leaves.items():
        if found := find_array(value, label):
            on = on or (None if found.is_pinned else found.device)
            words.append(
                f"{label}: {dtypes.name_of(found.code)}{list(found.shape)}{'' if found.contiguous else ' strided'}"
            )
        elif isinstance(value, numbers.Integral) and not isinstance(value, bool):
            words.append(f"{label} < 2**{_bit_length(value)}")
        elif not isinstance(value, numbers.Number) or isinstance(value, bool):
            words.append(f"{label}={text_of(value)}")
    return on or device(), ", ".join(words)


def _bit_length(number: Any) -> int:
    """An integer may be a length, but also a step's number, which must not be tuned for at each call."""
    bits = min(int(number.value if isinstance(number, Scalar) else number).bit_length(), 65)
    if isinstance(number, Scalar):  # comparing ties an operator's trace to this range, and not to the value
        _ = (1 << bits) // 2 <= abs(number) < 1 << bits
    return bits


def counts_by_value(value: object) -> bool:
    """Or else only its type counts. The answer is the same for all values of a type."""
    is_plain = value is None or isinstance(value, numbers.Number | str | tuple | enum.Enum | type)
    return is_plain or inspect.isroutine(value) or "dtype" in type_name(value).lower()


def text_of(value: object) -> str:
    if inspect.isroutine(value) or isinstance(value, type):
        return str(getattr(value, "__qualname__", value))
    return repr(value) if counts_by_value(value) else type_name(value)


def gpu_of(on: Device) -> str:
    return f"{on.name}, {on.target}, {on.sm_count} SMs"


def code_of(function: object, candidates: Sequence[str]) -> str:
    """A digest of the candidates, of the function, and of the functions and the kernels that it can reach."""
    reached = guards.Outside([function]).reached.values()
    digests = {hashlib.sha256(each).digest() for value in reached for each in _code_in(value)}
    return hashlib.sha256(repr(candidates).encode() + b"".join(sorted(digests))).hexdigest()[:16]


def _code_in(value: Any) -> Iterator[bytes]:
    kind = type(value)
    if kind is FunctionType and not guards.is_library(value.__module__):
        yield from _code_in(value.__code__)
    elif kind is CodeType:
        yield (
            value.co_code
            + repr([value.co_names, *(x for x in value.co_consts if type(x) in (int, float, str))]).encode()
        )
        for constant in value.co_consts:
            yield from _code_in(constant)
    elif issubclass(kind, Module | Kernel):
        code = value._code if issubclass(kind, Module) else value._source
        yield getattr(getattr(code, "image", None), "data", b"")
        if program := getattr(value, "_program", None):  # its templates are not in the image
            yield program.request.source.encode("utf-8", "replace")
    elif kind.__name__ == "JITFunction":
        yield value.src.encode()
    elif issubclass(kind, str | Path):
        if len(text := str(value)) >= _SOURCE_LENGTH and "\n" in text:
            yield text.encode("utf-8", "replace")
        elif text.endswith(_CODE_SUFFIXES):
            with contextlib.suppress(OSError, ValueError):
                yield Path(text).read_bytes()
