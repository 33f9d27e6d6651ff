"""A compiled function: its kernels, their launches and their memory. It holds only what JSON can, to be cached."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

# What a launch passes: a kind, and a position among those of that kind. The kinds are those of a `Buffer`, and `map`.
Operand = tuple[str, int]
WIDEST_ACCESS = 16  # bytes, which is the most alignment that a kernel needs


class Kernel(NamedTuple):
    name: str
    ptx: str
    signature: str
    blocks: int
    threads: int
    shared_bytes: int
    alignments: list[int]  # of each parameter; every launch checks them, also after `Graph.replace`
    pdl: bool  # it may start before the previous kernel has ended


class Launch(NamedTuple):
    kernel: int  # or the position of the loop among the plan's, or the site of the extern or the sum
    operands: list[Operand]  # after the arena. A loop or an extern has its inputs, its own memory, and its results.
    waits: list[int]
    lines: list[str]  # of the source, as `file:3,7` for each file
    kind: str = "kernel"  # or scan, extern or all_sum
    bytes_read: int = 0  # counting each element once, as if caches were large enough
    bytes_written: int = 0


class TensorMapLayout(NamedTuple):
    operand: Operand
    offset: int
    extents: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]
    swizzle: int
    is_tf32: bool


class Loop(NamedTuple):
    """A scan. Its memory holds the arena of its body, and then two copies of each carried value, which take turns."""

    body: Plan
    turns: int
    carried: int
    scanned: int
    is_reversed: bool
    pitches: list[int]  # the padded bytes of each carried value, each row that is read, and each row that is written

    @property
    def nbytes(self) -> int:
        return self.body.arena_bytes + 2 * sum(self.pitches[: self.carried])


class Plan(NamedTuple):
    kernels: list[Kernel]  # with those of its loops, whose own lists are empty
    launches: list[Launch]
    maps: list[TensorMapLayout]
    scratch: list[tuple[int, int]]  # each buffer's offset in the arena, and its bytes
    arena_bytes: int
    alignments: list[int]  # that each argument needs
    has_branches: bool  # or else the launches form a chain
    notes: list[str]  # what missed a fast path, where and why; with those of its loops, whose own lists are empty
    loops: list[Loop]

    def to_bytes(self) -> bytes:
        return json.dumps(self).encode()

    @staticmethod
    def from_bytes(stored: bytes) -> Plan:
        return _from_lists(json.loads(stored))


def _from_lists(fields: list[Any]) -> Plan:
    for at, kind in enumerate((Kernel, Launch, TensorMapLayout)):
        fields[at] = [kind(*each) for each in fields[at]]
    fields[-1] = [Loop(_from_lists(body), *rest) for body, *rest in fields[-1]]
    return Plan(*fields)
