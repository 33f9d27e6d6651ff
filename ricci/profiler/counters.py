"""What `ricci.profile(counters=True)` counts on the reference device, and its report."""

from __future__ import annotations

import collections
import dataclasses
import html
from collections.abc import Iterable
from typing import TypeVar

from ricci._base.wording import printable
from ricci.reference.run.counting import Line, Tally

Key = TypeVar("Key")
_UNITS = ("integer", "fp16", "fp32", "fp64", "special", "tensor")
_HEADINGS = "Line", "Requests", "Sectors", "Ideal", "Wavefronts", "Conflicts", "Lanes", "Source"
_SOURCE_WIDTH = 80


@dataclasses.dataclass(frozen=True, repr=False)
class Counters:
    """Counts for some kernels, or for one of their lines. Loads, stores and atomics count together.

    Attributes
    ----------
    global_requests, global_sectors, ideal_sectors : int
        A warp's instructions that reach global memory; the 32-byte pieces that they touch; and the fewest that would
        hold their bytes.
    shared_wavefronts, bank_conflicts : int
        The turns that accesses to shared memory take, and how many of those a better layout would save.
    global_bytes, shared_bytes : int
        Read or written, by bulk copies and `wgmma` too.
    instructions : int
        PTX instructions, each counted once for a warp.
    active_lanes : float
        In the average instruction.
    arithmetic : dict of str to int
        Instructions by unit: "integer", "fp16", "fp32", "fp64", "special" and "tensor".
    lines : dict of int to Counters
        By line of source, or of PTX if it names no source, with the most waste first.
    """

    global_requests: int
    global_sectors: int
    ideal_sectors: int
    shared_wavefronts: int
    bank_conflicts: int
    global_bytes: int
    shared_bytes: int
    instructions: int
    active_lanes: float
    arithmetic: dict[str, int]
    lines: dict[int, Counters]
    _title: str = ""
    _rows: tuple[tuple[str, ...], ...] = ()

    def __repr__(self) -> str:
        rows = [_HEADINGS, *self._rows] if self._rows else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ("  ".join((row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:]), row[-1])) for row in rows)
        return "\n".join((*self._summary(), *map(str.rstrip, table)))

    def _repr_html_(self) -> str:
        def row(tag: str, cells: tuple[str, ...]) -> str:
            *figures, source = map(html.escape, cells)
            last = f'<{tag} style="text-align: left"><code>{source}</code></{tag}>'
            return "<tr>" + "".join(f"<{tag}>{each}</{tag}>" for each in figures) + last + "</tr>"

        rows = row("th", _HEADINGS) + "".join(row("td", each) for each in self._rows)
        return f"<p>{'<br>'.join(map(html.escape, self._summary()))}</p><table>{rows}</table>"

    def _summary(self) -> list[str]:
        units = ", ".join(f"{count:,} {unit}" for unit, count in self.arithmetic.items() if count) or "none"
        return [
            *([self._title] if self._title else []),
            f"Global memory: {self.global_bytes:,} bytes, {self.global_requests:,} requests, "
            f"{self.global_sectors:,} sectors (ideally {self.ideal_sectors:,})",
            f"Shared memory: {self.shared_bytes:,} bytes, {self.shared_wavefronts:,} wavefronts, "
            f"{self.bank_conflicts:,} bank conflicts",
            f"Instructions: {self.instructions:,}, with {self.active_lanes:.1f} active lanes. Arithmetic: {units}",
        ]


def _counters(counts: collections.Counter[str]) -> Counters:
    return Counters(
        global_requests=counts["global_requests"],
        global_sectors=counts["global_sectors"],
        ideal_sectors=counts["ideal_sectors"],
        shared_wavefronts=counts["shared_wavefronts"],
        bank_conflicts=counts["shared_wavefronts"] - counts["ideal_wavefronts"],
        global_bytes=counts["global_bytes"],
        shared_bytes=counts["shared_bytes"],
        instructions=counts["instructions"],
        active_lanes=counts["lanes"] / max(counts["instructions"], 1),
        arithmetic={unit: counts[unit] for unit in _UNITS},
        lines={},
    )


def _waste(counters: Counters) -> tuple[int, int]:
    wasted = counters.global_sectors - counters.ideal_sectors + counters.bank_conflicts
    return wasted, counters.global_sectors + counters.shared_wavefronts


def add_up(tallies: Iterable[Tally]) -> Counters:
    names: dict[str, None] = {}
    sources: dict[Line, str] = {}
    by_line: dict[Line, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    by_number: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for tally in tallies:
        names[tally.name] = None
        for line, (source, counts) in tally.by_line().items():
            sources[line] = source
            by_line[line].update(counts)
            by_number[line.number].update(counts)
    rows = []
    for line, each in _worst_first(by_line).items():
        if each.global_bytes or each.shared_bytes:
            in_global = each.global_requests, each.global_sectors, each.ideal_sectors
            figures = *in_global, each.shared_wavefronts, each.bank_conflicts
            place, source = f"{line.file.rpartition('/')[2]}:{line.number}", printable(sources[line][:_SOURCE_WIDTH])
            rows.append((place, *(f"{figure:,}" for figure in figures), f"{each.active_lanes:.1f}", source))
    total = _counters(sum(by_number.values(), collections.Counter()))
    return dataclasses.replace(total, lines=_worst_first(by_number), _title=", ".join(names), _rows=tuple(rows))


def _worst_first(counts: dict[Key, collections.Counter[str]]) -> dict[Key, Counters]:
    found = ((key, _counters(each)) for key, each in counts.items())
    return dict(sorted(found, key=lambda item: _waste(item[1]), reverse=True))
