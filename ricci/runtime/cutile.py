"""The `cutile_python_v1` convention: an array is a pointer, its shape and its strides."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from ricci._base.wording import describe
from ricci._core.launch.convention import Convention
from ricci.errors import ArgumentError
from ricci.ptx.image import Entry
from ricci.runtime import cutile_symbols
from ricci.runtime import signature as signatures
from ricci.runtime.code import Code
from ricci.runtime.cutile_arrays import ArrayExpander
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


def require_convention(convention: object) -> None:
    if not isinstance(convention, str) or convention != CONVENTION:
        raise ArgumentError(f"The convention is None or {CONVENTION!r}; got {describe(convention)}.")


def make_kernel(code: Code, entry: Entry, signature: str | None) -> Kernel:
    """What a pickle calls."""
    return create_kernel(code, entry, signatures.from_pickle(signature))


def create_kernel(code: Code, entry: Entry, signature: str | None) -> Kernel:
    name = cutile_symbols.function_name(entry.name) or entry.name
    declared = _parse(signature)
    assumptions = iter(_assumptions(name, entry.name, declared))
    arguments: list[Param] = []
    flat: list[Param] = []
    labels: list[str] = []
    expanders: list[ArrayExpander | None] = []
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
            expander = ArrayExpander(label, each.param, each.rank, index, assumed)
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
