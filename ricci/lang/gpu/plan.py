"""A compiled function: its kernels, their launches and their memory. It holds only what JSON can, to be cached."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

# What a launch passes: a kind, and a position among those of that kind. The kinds are those of a `Buffer`, and `map`.
Operand = tuple[str, int]


class Kernel(NamedTuple):
    name: str
    ptx: str
    signature: str
    blocks: int
    threads: int
    shared_bytes: int


class Launch(NamedTuple):
    kernel: int
    operands: list[Operand]  # after the arena
    waits: list[int]
    line: str


class TensorMapLayout(NamedTuple):
    operand: Operand
    offset: int
    extents: list[int]
    strides: list[int]
    box: list[int]


class Plan(NamedTuple):
    kernels: list[Kernel]
    launches: list[Launch]
    maps: list[TensorMapLayout]
    scratch: list[tuple[int, int]]  # each buffer's offset in the arena, and its bytes
    arena_bytes: int
    alignments: list[int]  # that each argument needs
    has_branches: bool  # or else the launches form a chain

    def to_bytes(self) -> bytes:
        return json.dumps(self).encode()

    @staticmethod
    def from_bytes(stored: bytes) -> Plan:
        fields: list[Any] = json.loads(stored)
        for at, kind in enumerate((Kernel, Launch, TensorMapLayout)):
            fields[at] = [kind(*each) for each in fields[at]]
        return Plan(*fields)
