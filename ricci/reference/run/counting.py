"""Sets the engine's counters up for a launch, and adds them up by source line."""

from __future__ import annotations

import bisect
import collections
import itertools
import linecache
import operator
import re
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from ricci.ptx.bodies import Unit
from ricci.reference.checks import places
from ricci.reference.decoder.layout import NamedRegion, table_of
from ricci.reference.decoder.ops import Op
from ricci.reference.engine.enums import Count, Space
from ricci.reference.linker.kernel import LinkedKernel
from ricci.reference.state.launch import LaunchState, LentArray, merged_spans

# They move their bytes in requests of their own, which a warp's addresses do not decide.
_IN_BULK = ("cp.async.bulk", "wgmma", "wmma.move", "tensormap", "mbarrier", "st.async", "tex", "stop")
_SECTOR_BYTES = 32
_SPECIAL = ("sin", "cos", "ex2", "lg2", "tanh", "rcp", "sqrt", "rsqrt")
_ARITHMETIC = re.compile(
    r"(add|sub|mul|mad)(c|24)?|fma|div|rem|abs|neg|min|max|sad|dp[24]a|setp?|selp"
    r"|and|or|xor|not|lop3|sh[lrf]|bf[ei]|popc|clz|prmt"
)
_UNITS_OF_TYPES = {"f64": "fp64", "f32": "fp32", **dict.fromkeys(("f16", "f16x2", "bf16", "bf16x2"), "fp16")}
# The language quotes its source in such comments, before the instructions that compute a line.
_QUOTED_SOURCE = re.compile(r"\s*// (.+?):(\d{1,9}): (.*)")


class Line(NamedTuple):
    file: str  # "PTX" if the code names no source
    number: int


class Tally:
    """The counts of all launches of one kernel, for each of its operations."""

    def __init__(self, unit: Unit, linked: LinkedKernel) -> None:
        self.unit, self.linked = unit, linked
        self.symbol, self.name = linked.function.name, places.kernel_name(linked)
        self._totals = array("Q", bytes(8 * len(Count) * len(linked.ops)))
        self._moves_in_bulk = bytes(op.name.startswith(_IN_BULK) for op in linked.ops)

    def attach(self, state: LaunchState) -> None:
        state.worker.count_into(self._totals, self._moves_in_bulk, _skews(state.arrays))

    def operations_run(self) -> list[Op]:
        return list(itertools.compress(self.linked.ops, self._totals[Count.INSTRUCTIONS :: len(Count)]))

    def by_line(self) -> dict[Line, tuple[str, collections.Counter[str]]]:
        """Each line's text, and its counts by the lower-case name of a `Count` or of an arithmetic unit."""
        lines: dict[Line, tuple[str, collections.Counter[str]]] = {}
        text, counted = self.unit.text.split("\n"), set()
        numbers = range(self.linked.function.line, max(op.origin.line for op in self.linked.ops))
        matches = ((at, _QUOTED_SOURCE.fullmatch(text[at])) for at in numbers)
        quotes = [(at, Line(found[1], int(found[2])), found[3]) for at, found in matches if found]
        for index, op in enumerate(self.linked.ops):
            row = self._totals[index * len(Count) : (index + 1) * len(Count)]
            if not row[Count.INSTRUCTIONS]:
                continue
            counts = collections.Counter({each.name.lower(): row[each] for each in Count})
            # One instruction may be several operations, and the first may only jump over the rest.
            if id(op.origin) in counted or (op.name == "jump" and not op.origin.name.startswith("br")):
                del counts["instructions"], counts["lanes"]
            else:
                counted.add(id(op.origin))
                counts[_unit_of(op.origin.name)] += row[Count.INSTRUCTIONS]
            line, source = self._source_of(op, text, quotes)
            lines.setdefault(line, (source, collections.Counter()))[1].update(counts)
        return lines

    def _source_of(self, op: Op, text: Sequence[str], quotes: Sequence[tuple[int, Line, str]]) -> tuple[Line, str]:
        if (location := places.users_location(op)) and location.line:
            source = linecache.getline(self.unit.files().get(location.file, ""), location.line).strip()
            return Line(places.source_name(self.unit, location), location.line), source
        # A load comes before the line that it is for, and a store after it.
        after = bisect.bisect(quotes, op.origin.line, key=operator.itemgetter(0))
        if quotes:
            return quotes[min(after, len(quotes) - 1) if op.name.startswith("load") else max(after - 1, 0)][1:]
        return Line("PTX", op.origin.line), text[op.origin.line - 1].strip()


def _skews(arrays: Sequence[LentArray]) -> bytes:
    """A GPU's allocation starts a sector, and NumPy's need not. So its addresses are counted as if it did."""
    skews = {}
    for each in arrays:
        owner: Any = each.array
        while hasattr(getattr(owner, "base", None), "__array_interface__"):
            owner = owner.base
        if hasattr(owner, "base") and hasattr(owner, "__array_interface__"):
            skews[each.start] = owner.__array_interface__["data"][0] % _SECTOR_BYTES
    spans = merged_spans(each for each in arrays if skews.get(each.start))
    return table_of(NamedRegion("", Space.GLOBAL, start, end - start, skews[start]) for start, end in spans)


def _unit_of(instruction: str) -> str:
    opcode, *modifiers = instruction.split(".")
    if opcode == "mma" or instruction.startswith(("wgmma.mma", "wmma.mma")):
        return "tensor"
    if opcode in _SPECIAL:
        return "special"
    if not _ARITHMETIC.fullmatch(opcode):
        return "other"
    return "integer" if opcode == "selp" else _UNITS_OF_TYPES.get(modifiers[-1], "integer")
