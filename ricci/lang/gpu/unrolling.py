"""Lists the launches of every turn of a plan's loops. The turns share their kernels, and differ only in addresses."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from ricci.lang.gpu.machine import Unsupported
from ricci.lang.gpu.plan import Launch, Loop, Operand, Plan, TensorMapLayout

MAX_LAUNCHES = 1_000_000
_Address = tuple[str, int, int]  # an operand of the outermost plan, and an offset in it


def count_launches(plan: Plan) -> int:
    inside = sum(loop.turns * count_launches(loop.body) - 1 for loop in plan.loops)
    return len(plan.launches) + inside


class Unrolled:
    """An operand of the kind `window` is an address inside a scratch buffer."""

    def __init__(self, plan: Plan) -> None:
        if (count := count_launches(plan)) > MAX_LAUNCHES:
            raise Unsupported(f"its scans take {count:,} launches, and the most is {MAX_LAUNCHES:,}")
        self.launches: list[Launch] = []
        self.maps: list[TensorMapLayout] = []
        self.windows: dict[tuple[int, int], int] = {}  # the position of each, by its buffer and its offset
        self._last_sum: list[int] = []
        self._add(plan, lambda kind, position: (kind, position, 0), [])

    def _operand(self, address: _Address) -> Operand:
        kind, position, offset = address
        return (
            ("window", self.windows.setdefault((position, offset), len(self.windows))) if offset else (kind, position)
        )

    def _add(self, plan: Plan, locate: Callable[[str, int], _Address], before: list[int]) -> list[int]:
        """Adds the plan's launches after those in `before`, and gives the ones that nothing in it waits for."""
        ends: list[list[int]] = []
        first_map = len(self.maps)
        self.maps += [each._replace(operand=self._operand(locate(*each.operand))) for each in plan.maps]
        for launch in plan.launches:
            waits = sorted({end for at in launch.waits for end in ends[at]}) or before
            addresses = [
                (kind, first_map + at, 0) if kind == "map" else locate(kind, at) for kind, at in launch.operands
            ]
            if launch.kind == "scan":
                ends.append(self._add_turns(plan.loops[launch.kernel], addresses, waits))
            elif launch.kind == "all_sum":
                ends.append(self._add_sum(launch, waits))
            else:
                ends.append([len(self.launches)])
                self.launches.append(launch._replace(operands=list(map(self._operand, addresses)), waits=waits))
        awaited = {at for launch in plan.launches for at in launch.waits}
        return [end for at, own in enumerate(ends) if at not in awaited for end in own]

    def _add_sum(self, launch: Launch, waits: list[int]) -> list[int]:
        """It lies between two marks for the watchdog, and follows the sum before, since NCCL takes one at a time."""
        waits = sorted({*waits, *self._last_sum})
        for kind in ("mark", "all_sum", "mark"):
            self.launches.append(launch._replace(operands=[], waits=waits, kind=kind))
            waits = self._last_sum = [len(self.launches) - 1]
        return waits

    def _add_turns(self, loop: Loop, addresses: Sequence[_Address], before: list[int]) -> list[int]:
        count, shared, inputs = loop.carried, loop.carried + loop.scanned, len(loop.body.alignments)
        memory, results, pitches = addresses[inputs], addresses[inputs + 1 :], loop.pitches
        starts = list(itertools.accumulate(pitches[:count], initial=0))
        scratch = [_moved(memory, offset) for offset, _ in loop.body.scratch]
        carried = list(addresses[:count])
        for turn in range(loop.turns):
            row, copy = (
                loop.turns - 1 - turn if loop.is_reversed else turn,
                loop.body.arena_bytes + turn % 2 * starts[-1],
            )
            rows = [_moved(addresses[at], row * pitches[at]) for at in range(count, shared)]
            arguments = [*carried, *rows, *addresses[shared:inputs]]
            carried = (
                [*results[:count]] if turn == loop.turns - 1 else [_moved(memory, copy + at) for at in starts[:-1]]
            )
            rows = [_moved(each, row * pitch) for each, pitch in zip(results[count:], pitches[shared:], strict=True)]
            known = {"argument": arguments, "result": carried + rows, "scratch": scratch}
            before = self._add(loop.body, functools.partial(_looked_up, known), before)
        return before


def _moved(address: _Address, offset: int) -> _Address:
    return *address[:2], address[2] + offset


def _looked_up(known: dict[str, list[_Address]], kind: str, position: int) -> _Address:
    return known[kind][position] if kind in known else (kind, position, 0)
