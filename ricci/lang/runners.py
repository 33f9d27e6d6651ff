"""The two back ends, behind one interface: each says how to prepare an argument, and then runs with those."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import numpy as np

import ricci
from ricci._wording import callers_level
from ricci.lang import boundary
from ricci.lang.boundary import Leaf
from ricci.lang.evaluate import HELD_AS, Plan
from ricci.lang.options import Options
from ricci.lang.ssa import Node, Program

Converter = Callable[[Any], Any]


class Runner(Protocol):
    program: Program

    def converter(self, position: int, leaf: Leaf) -> Converter | None:
        """For that input, and for anything like `leaf`. None if it can be taken as it is."""

    def run(self, arguments: list[Any], addresses: Sequence[int], from_host: Collection[int]) -> list[ricci.Array]: ...

    def rest(self) -> None:
        """Lets go of spare memory."""


class NumPyRunner:
    def __init__(self, name: str, program: Program, device: ricci.Device) -> None:
        self.name, self.program, self.device, self.plan = name, program, device, Plan(program)

    def converter(self, position: int, leaf: Leaf) -> Converter:
        node = self.program.nodes[position]
        if leaf.is_number:
            return lambda value: np.array(boundary.scalar(self.name, node, value), HELD_AS[node.dtype])
        return lambda value: boundary.on_host(value).astype(HELD_AS[node.dtype], copy=False)

    def run(self, arguments: list[Any], addresses: Sequence[int], from_host: Collection[int]) -> list[ricci.Array]:
        values = self.plan.run(arguments)
        with self.device:
            return list(map(boundary.to_array, values, self.program.outputs))

    def rest(self) -> None:
        pass


class PtxRunner:
    def __init__(
        self,
        name: str,
        program: Program,
        device: ricci.Device,
        tf32: bool,
        numbers: Sequence[int],
        donated: Sequence[int],
    ) -> None:
        from ricci.lang.gpu import executable, machine

        self.name, self.program, self.device = name, program, device
        heirs = _heirs(program, [position for position in donated if position not in numbers])
        self.executable = executable.Executable(name, program, device, machine.of_device(device, tf32), numbers, heirs)
        self.indexing = _behind_indices(program)
        self.always_waits = device.is_reference or os.environ.get("RICCI_SYNC", "0") not in ("", "0")
        self.is_first = True

    def converter(self, position: int, leaf: Leaf) -> Converter | None:
        if leaf.is_number:
            return functools.partial(boundary.scalar, self.name, self.program.nodes[position])
        if leaf.device is not self.device:
            return self.copy
        if not leaf.is_dense:
            return self.dense_copy
        return self.copy if leaf.address % self.executable.plan.alignments[position] else None

    def copy(self, array: Any) -> ricci.Array:
        with self.device:
            return ricci.array(array)

    def dense_copy(self, array: Any) -> ricci.Array:
        from ricci import templates

        leaf = boundary.leaf_of(array)
        with self.device:
            result = ricci.empty(leaf.shape, leaf.dtype)
            templates.strided_copy(leaf.dtype)(array, result)
        return result

    def run(self, arguments: list[Any], addresses: Sequence[int], from_host: Collection[int]) -> list[ricci.Array]:
        results = self.executable.run(arguments, addresses)
        if faults := self.executable.faults:
            # A wrong index raises at once wherever the wait for it costs little.
            waits, self.is_first = self.is_first or self.always_waits, False
            if waits or (from_host and not self.indexing.isdisjoint(from_host)):
                faults.wait()
        return results

    def rest(self) -> None:
        self.executable.shelf.clear()


def _heirs(program: Program, donated: Sequence[int]) -> dict[int, int]:
    """The first result of a shape and dtype takes the first such donated input, and so on."""
    spare: dict[object, list[int]] = {}
    for position in reversed(donated):
        spare.setdefault((program.nodes[position].dtype, program.nodes[position].shape), []).append(position)
    return {at: left.pop() for at, node in enumerate(program.outputs) if (left := spare.get((node.dtype, node.shape)))}


def _behind_indices(program: Program) -> set[int]:
    """The positions of the integer inputs that some index is worked out from."""
    needed: set[Node] = set()
    for node in reversed(program.nodes):
        if node in needed:
            needed.update(x for x in node.inputs if not x.is_float)
        if node.primitive in ("gather", "scatter"):
            needed.add(node.inputs[1])
    return {position for position, node in enumerate(program.nodes) if node.primitive == "input" and node in needed}


def make(
    name: str,
    compile: Callable[[bool], Program],
    device: ricci.Device,
    options: Options,
    numbers: Sequence[int],
    donated: Sequence[int],
) -> Runner:
    """`compile` is told whether it may use the primitive `attention`."""
    if options.backend == "ptx" or not (options.backend or options.float64 or device.is_reference):
        from ricci.lang.gpu.machine import Unsupported

        try:
            return PtxRunner(name, compile(options.tf32), device, options.tf32, numbers, donated)
        except Unsupported as reason:
            message = f"{name} cannot be compiled for {device}, since {reason}."
            if options.backend:
                raise ricci.ArgumentError(f'{message} Load it with backend="numpy".') from None
            warnings.warn(f'{message} It runs on the CPU; backend="numpy" asks for that.', stacklevel=callers_level())
    return NumPyRunner(name, compile(False), device)
