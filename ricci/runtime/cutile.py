"""The `cutile_python_v1` convention: an array is a pointer, its shape and its strides."""

from __future__ import annotations

import re
import threading
from dataclasses import dataclass, replace
from typing import Any

from ricci import dtypes
from ricci._base.wording import counted, describe
from ricci._core.launch import refusals
from ricci._core.launch.convention import Convention
from ricci._core.memory.transfer import Found, find_array
from ricci.errors import ArgumentError
from ricci.ptx.image import Entry
from ricci.runtime import cutile_symbols, overlap
from ricci.runtime import signature as signatures
from ricci.runtime.code import Code
from ricci.runtime.cutile_symbols import Assumptions
from ricci.runtime.kernel import Kernel
from ricci.runtime.params import Param

CONVENTION = "cutile_python_v1"

_ARRAY = re.compile(r"(const )?array ?< ?(\w+) ?, ?(\d{1,2}) ?(?:, ?(i32|u32|i64) ?)?> ?([A-Za-z_]\w*)?", re.ASCII)
_COMMA_BETWEEN_ENTRIES = re.compile(r",(?![^<>]{0,200}>)")


class CuTileKernel(Kernel):
    """A kernel that cuTile exported."""

    def __reduce__(self) -> tuple[Any, ...]:
        return make_kernel, (self._source, self._entry, self._signature)


@dataclass(frozen=True)
class _Declared:
    """One entry of a signature. For an array, `param` is its pointer."""

    param: Param
    rank: int | None = None
    index: str = "i32"

    @property
    def type(self) -> str:
        if self.rank is None:
            return self.param.type
        return cutile_symbols.array_type(self.param.type.removeprefix("const ").rstrip("*"), self.rank, self.index)


class _Calls(threading.local):
    """The arrays that the current launch has expanded so far. It is a stack, since a signal handler may launch too."""

    def __init__(self) -> None:
        self.stack: list[list[overlap.Footprint]] = []


_calls = _Calls()


class _Array:
    """Expands an array, if the kernel's assumptions hold for it."""

    def __init__(self, label: str, pointer: Param, rank: int, index: Param, assumed: Assumptions) -> None:
        self.label, self.rank, self.index, self.assumed = label, rank, index, assumed
        self.element, self.is_written = dtypes.BY_NAME[str(pointer.dtype)], pointer._written
        self.code, self.size = self.element.code, self.element.size
        self.indices = range(index._range[0], index._range[1] + 1)
        self.is_first = self.is_last = True
        self.must_not_overlap: list[tuple[int, _Array]] = []  # earlier arrays that it must not overlap

    def set_predecessors(self, earlier: list[_Array]) -> None:
        for index, other in enumerate(earlier):
            self.is_first = other.is_last = False
            if (self.is_written or other.is_written) and not self.assumed.alias_groups & other.assumed.alias_groups:
                self.must_not_overlap.append((index, other))

    def __call__(self, value: object) -> list[object]:
        stack = _calls.stack
        footprints = [] if self.is_first else stack.pop()  # popped first, so that an error leaves no stale entry
        found = find_array(value, self.label)
        if found is None:
            raise self._error(f"expected an array, got {describe(value)}. An address has no shape: pass the array.")
        if found.code != self.code:
            raise refusals.wrong_dtype(self.label, self.code, found.code, found.array)
        shape, given = found.shape, found.strides
        if len(shape) != self.rank:
            raise self._error(f"expected {counted(self.rank, 'axis', 'axes')}, got the shape {shape}. Reshape it.")
        strides, dense, is_empty = [0] * self.rank, 1, 0 in shape
        for axis in reversed(range(self.rank)):
            extent = shape[axis]
            self._check_extent(axis, extent)
            if extent > 1 and not is_empty:
                strides[axis] = self._checked_stride(axis, given[axis] if given else dense * self.size)
            else:
                strides[axis] = self.assumed.axes[axis].any_valid_stride()  # the index on this axis is always 0
            dense *= extent
        low, high = found.span
        if (furthest := max(-low, high - self.size) // self.size) not in self.indices:
            raise self._overflow("its furthest element's offset", furthest)
        address = found.address
        footprints.append((address + low, address + high, address, shape, given, self.size))
        self._check_overlaps(found, footprints)
        if not self.is_last:
            stack.append(footprints)
        return [found.array, *shape, *strides]

    def _check_overlaps(self, found: Found, footprints: list[overlap.Footprint]) -> None:
        if not (found.contiguous or self.assumed.may_repeat) and overlap.repeats_elements(found, self.size):
            raise self._error(
                "it is broadcast or overlaps itself, but the kernel was exported for an array whose elements are "
                "distinct. Pass a copy, or export the kernel with may_alias_internally=True."
            )
        for index, other in self.must_not_overlap:
            if overlap.share_elements(footprints[index], footprints[-1]):
                raise self._error(
                    f"it overlaps {other.label}, but the kernel was exported for separate arrays. Pass a copy, export "
                    "both with a name in common in alias_groups, or declare both const if neither is written."
                )

    def _check_extent(self, axis: int, extent: int) -> None:
        if extent not in self.indices:
            raise self._overflow(f"the extent of axis {axis}", extent)
        if extent % (divisor := self.assumed.axes[axis].extent_divisor):
            raise self._error(
                f"axis {axis} has extent {extent:,}, but the kernel was exported for a multiple of {divisor}. "
                "Pad the array, or export the kernel without that constraint."
            )

    def _checked_stride(self, axis: int, nbytes: int) -> int:
        stride, rest = divmod(nbytes, self.size)
        if rest:
            raise self._error(f"axis {axis} has a stride of {nbytes} bytes, which splits an element. Pass a copy.")
        if stride not in self.indices:
            raise self._overflow(f"the stride of axis {axis}", stride)
        if wanted := self.assumed.axes[axis].violated_assumption(stride):
            raise self._error(
                f"axis {axis} has stride {stride:,}, but the kernel was exported for {wanted}. "
                "Pass a copy with that layout, or export the kernel without that constraint."
            )
        return stride

    def _overflow(self, what: str, value: int) -> ArgumentError:
        return self._error(
            f"{what} is {value:,}, which overflows the index type {self.index.type}. "
            "Export the kernel with index_dtype=int64, or pass a smaller array."
        )

    def _error(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{self.label}: {problem}")


def require_convention(convention: object) -> None:
    if not isinstance(convention, str) or convention != CONVENTION:
        raise ArgumentError(f"The convention is None or {CONVENTION!r}; got {describe(convention)}.")


def make_kernel(code: Code, entry: Entry, signature: str | None) -> Kernel:
    name = cutile_symbols.function_name(entry.name) or entry.name
    declared = _parse(signature)
    assumptions = iter(_assumptions(name, entry.name, declared))
    arguments: list[Param] = []
    flat: list[Param] = []
    labels: list[str] = []
    expanders: list[_Array | None] = []
    for position, each in enumerate(declared, 1):
        argument, own, expander = each.param, [each.param], None
        if each.rank is not None:
            argument = replace(argument, type=each.type if argument._written else f"const {each.type}")
        label = f"{name}, argument {position} ({argument})"
        if each.rank is not None:
            assumed, (index,) = next(assumptions), signatures.parse(each.index)
            alignment = max(each.param._alignment, assumed.alignment)
            own = [replace(each.param, _alignment=alignment, _strided=True), *[index] * (2 * each.rank)]
            argument = replace(argument, size=sum(param.size for param in own))
            expander = _Array(label, each.param, each.rank, index, assumed)
            expander.set_predecessors([earlier for earlier in expanders if earlier])
        arguments.append(argument)
        expanders.append(expander)
        flat += own
        labels += [label] * len(own)
    ours, theirs = [param.size for param in flat], [parameter.size for parameter in entry.parameters]
    if ours != theirs:
        raise ArgumentError(
            f"{name}: the signature expands to parameters of {ours} bytes, but the kernel's have {theirs}. "
            "Check each array's rank and index type, and leave constants out."
        )
    # The driver gives a tile kernel its threads, whatever the cubin records.
    entry = replace(entry, required_block=(1, 1, 1), max_threads=None)
    kernel = CuTileKernel._assemble(entry, arguments, flat, labels, Convention(name, arguments, expanders, len(flat)))
    kernel._source, kernel._signature = code, signature
    code.kernels.add(kernel)
    return kernel


def _parse(signature: object) -> list[_Declared]:
    if not isinstance(signature, str):
        raise ArgumentError(
            f"A cuTile kernel needs a signature such as 'array<f32, 2> x, f32 a'; got {describe(signature)}."
        )
    signatures.check_length(signature)
    entries, forms = [], {}
    for position, text in enumerate(_COMMA_BETWEEN_ENTRIES.split(signature)):
        entry = " ".join(text.split())
        if match := _ARRAY.fullmatch(entry):
            const, element, rank, index, name = match.groups("")
            entry, forms[position] = f"{const}{element}* {name}", (int(rank), index or "i32")
        if "<" in entry or (match and match[2] == "void"):
            raise ArgumentError(
                f"Signature entry {position + 1} ({text.strip()[:80]!r}): expected an element type, a rank and "
                "perhaps an index type, as in 'array<f32, 2> x' or 'array<f32, 2, i64> x'."
            )
        entries.append(entry)
    parsed = signatures.parse(",".join(entries))
    return [_Declared(param, *forms.get(position, ())) for position, param in enumerate(parsed)]


def _assumptions(name: str, symbol: str, declared: list[_Declared]) -> list[Assumptions]:
    """What the kernel assumes of each array. A custom symbol name records no assumptions."""
    exported = cutile_symbols.read(symbol)
    if exported is None:
        return [cutile_symbols.no_assumptions(each.rank) for each in declared if each.rank is not None]
    # A list is declared as its pointer and its length, which the symbol does not spell.
    has_lists = any(each.type == cutile_symbols.LIST for each in exported)
    ours = [each.type for each in declared if each.rank is not None or not has_lists]
    theirs = [each.type for each in exported if each.assumptions or not has_lists]
    if ours != theirs:
        raise ArgumentError(
            f"{name}: the signature says ({', '.join(ours)}), but the kernel was exported for ({', '.join(theirs)}). "
            "Correct the signature."
        )
    return [each.assumptions for each in exported if each.assumptions]
