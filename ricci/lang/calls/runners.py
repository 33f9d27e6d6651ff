"""The two back ends, behind one interface: each says how to prepare an argument, and then runs with those."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import numpy as np

from ricci._base import settings
from ricci._base.wording import callers_level
from ricci._core.device.device import Device
from ricci.errors import ArgumentError
from ricci.lang.calls import leaves
from ricci.lang.calls.leaves import Leaf
from ricci.lang.calls.options import Options
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.ir.evaluate import Interpreter
from ricci.lang.ir.primitives.layout import Reshape
from ricci.lang.ir.primitives.lookups import Lookup, check_indices
from ricci.lang.ir.primitives.sources import Input, label_of
from ricci.lang.ir.ssa import Node, Program
from ricci.runtime import memory
from ricci.runtime.memory import Array

Converter = Callable[[Any], Any]
Pairing = Callable[[Program], dict[int, int]]


class Runner(Protocol):
    program: Program
    donated_outputs: dict[int, int]  # the donated input that each result must end up in, by their positions

    def converter(self, position: int, leaf: Leaf) -> Converter | None:
        """Prepares arguments like `leaf` for the input at `position`. None if they can be used as they are."""

    def run(self, arguments: list[Any], addresses: Sequence[int], from_host: Collection[int]) -> list[Array]: ...

    def release_spares(self) -> None:
        """Lets go of spare memory."""


class NumPyRunner:
    def __init__(self, name: str, program: Program, device: Device, pair: Pairing) -> None:
        self.name, self.program, self.device, self.interpreter = name, program, device, Interpreter(program)
        self.donated_outputs = pair(program)

    def converter(self, position: int, leaf: Leaf) -> Converter:
        node = self.program.inputs[position]
        dtype = np.dtype(DTYPES[node.dtype].held_as)
        if leaf.is_number:
            return lambda value: np.array(leaves.scalar(self.name, node, value), dtype)
        return lambda value: leaves.on_host(value).astype(dtype, copy=False)

    def run(self, arguments: list[Any], addresses: Sequence[int], from_host: Collection[int]) -> list[Array]:
        values = self.interpreter.run(arguments)
        with self.device:
            return list(map(leaves.to_array, values, self.program.outputs))

    def release_spares(self) -> None:
        pass


class PtxRunner:
    def __init__(
        self,
        name: str,
        program: Program,
        device: Device,
        tf32: bool,
        numbers: Sequence[int],
        pair: Pairing,
    ) -> None:
        from ricci.lang.gpu import executable, machine

        self.name, self.program, self.device = name, program, device
        self.donated_outputs, target = pair(program), machine.of_device(device, tf32)
        self.executable = executable.Executable(name, program, device, target, numbers, self.donated_outputs)
        self.lookups, self.indexing = _uses_as_indices(program)
        self.always_waits = device._driver.is_synchronous or settings.waits_after_each_launch
        self.is_first = True

    def converter(self, position: int, leaf: Leaf) -> Converter | None:
        node = self.program.inputs[position]
        if leaf.is_number:
            convert = functools.partial(leaves.scalar, self.name, node)
            return (lambda x: self.checked(node, convert(x))) if node in self.lookups else convert
        if leaf.device is None:
            return lambda x: self.copy(node, self.checked(node, leaves.on_host(x)))
        if leaf.device is self.device and not leaf.is_dense:
            return functools.partial(self.dense_copy, node)
        is_ready = leaf.device is self.device and leaf.address % self.executable.plan.alignments[position] == 0
        return None if is_ready else functools.partial(self.copy, node)

    def checked(self, node: Node, values: Any) -> Any:
        """Indices that are still on the host can be refused before anything is launched or given up."""
        for lookup in self.lookups.get(node, ()):
            check_indices(lookup, np.asarray(values, np.int32).reshape(lookup.inputs[1].shape))
        return values

    def copy(self, node: Node, array: Any) -> Array:
        try:
            with self.device:
                return memory.array(array)
        except ArgumentError as error:
            raise ArgumentError(f"{self.name}: `{label_of(node)}` needs a copy. {error}") from None

    def dense_copy(self, node: Node, array: Any) -> Array:
        from ricci import templates

        leaf = leaves.leaf_of(array)
        # What the template cannot take goes through the host.
        with self.device, contextlib.suppress(ArgumentError):
            result = memory.empty(leaf.shape, leaf.dtype)
            templates.strided_copy(leaf.dtype)(array, result)
            return result
        return self.copy(node, array)

    def run(self, arguments: list[Any], addresses: Sequence[int], from_host: Collection[int]) -> list[Array]:
        is_synchronous = self.is_first or self.always_waits or not self.indexing.isdisjoint(from_host)
        self.is_first = False
        return self.executable.run(arguments, addresses, is_synchronous)

    def release_spares(self) -> None:
        self.executable.release_spares()


def _uses_as_indices(program: Program) -> tuple[dict[Node, list[Node]], set[int]]:
    """The lookups that take an input as it is, and the positions of the inputs that other indices come from."""
    lookups: dict[Node, list[Node]] = {}
    needed: set[Node] = set()
    for node in reversed(program.nodes):
        if node in needed:
            needed.update(x for x in node.inputs if not x.is_float)
        if node.is_a(Lookup):
            source = node.inputs[1].inputs[0] if node.inputs[1].is_a(Reshape) else node.inputs[1]
            if source.is_a(Input):
                lookups.setdefault(source, []).insert(0, node)
            else:
                needed.add(source)
    return lookups, {at for at, node in enumerate(program.inputs) if node in needed}


def make(
    name: str,
    compile: Callable[[bool], Program],
    device: Device,
    options: Options,
    numbers: Sequence[int],
    pair: Pairing,
) -> Runner:
    """`compile` is told whether it may use the primitive `attention`."""
    if options.backend == "ptx" or (device._driver.runs_machine_code and not (options.backend or options.float64)):
        from ricci.lang.gpu.machine import Unsupported

        try:
            return PtxRunner(name, compile(options.tf32), device, options.tf32, numbers, pair)
        except Unsupported as reason:
            message = f"{name} cannot be compiled for {device}, since {reason}."
            if options.backend:
                raise ArgumentError(f'{message} Load it with backend="numpy".') from None
            warnings.warn(f'{message} It runs on the CPU; backend="numpy" asks for that.', stacklevel=callers_level())
    return NumPyRunner(name, compile(False), device, pair)
