"""The two back ends, behind one interface: each says how to prepare an argument, and then runs with those."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import numpy as np

from ricci._base import settings
from ricci._core.device.device import Device
from ricci.errors import ArgumentError
from ricci.lang.calls import leaves
from ricci.lang.calls.leaves import Leaf
from ricci.lang.calls.options import Options
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.ir.evaluate import Interpreter
from ricci.lang.ir.primitives.autodiff import Barrier
from ricci.lang.ir.primitives.base import WithBody, with_bodies
from ricci.lang.ir.primitives.collectives import claims_of, ranks_of
from ricci.lang.ir.primitives.elementwise import Elementwise
from ricci.lang.ir.primitives.layout import Reshape, Slice
from ricci.lang.ir.primitives.lookups import Lookup, check_indices, row_count
from ricci.lang.ir.primitives.sources import Constant, Input, Iota, label_of
from ricci.lang.ir.ranks import Ranks
from ricci.lang.ir.ssa import Node, Program
from ricci.runtime import memory
from ricci.runtime.memory import Array

Converter = Callable[[Any], Any]
_MAX_FORMULA = 16  # nodes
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
        self.ranks, self.claims = ranks_of(program), claims_of(name, program, "NumPy")

    def converter(self, position: int, leaf: Leaf) -> Converter:
        node = self.program.inputs[position]
        dtype = np.dtype(DTYPES[node.dtype].held_as)
        if leaf.is_number:
            return lambda value: np.array(leaves.scalar(self.name, node, value), dtype)
        return lambda value: leaves.on_host(value).astype(dtype, copy=False)

    def run(self, arguments: list[Any], addresses: Sequence[int], from_host: Collection[int]) -> list[Array]:
        with self.device:
            values = self.interpreter.run(arguments) if self.ranks is None else self.run_together(self.ranks, arguments)
            return list(map(leaves.to_array, values, self.program.outputs))

    def run_together(self, ranks: Ranks, arguments: list[Any]) -> list[Any]:
        with ranks.lock:
            ranks.agree(self.claims)
            return self.interpreter.run(arguments)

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
        for lookup, indices in self.lookups.get(node, ()):
            check_indices(lookup, indices.run([np.asarray(values, DTYPES[node.dtype].held_as)])[0])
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


def _formula(indices: Node) -> Program | None:
    """The indices as a short function of one integer input, such as `at + iota(N)`, or None."""
    nodes = [indices]
    for node in nodes:
        if (
            node.is_float
            or len(nodes) > _MAX_FORMULA
            or not node.is_a(Input, Constant, Iota, Elementwise, Reshape, Slice, Barrier)
        ):
            return None
        nodes += node.inputs
    nodes = sorted(dict.fromkeys(reversed(nodes)), key=lambda node: not node.is_a(Input))
    return Program(nodes[:1], nodes, [indices]) if sum(node.is_a(Input) for node in nodes) == 1 else None


def _uses_as_indices(program: Program) -> tuple[dict[Node, list[tuple[Node, Interpreter]]], set[int]]:
    """For each input, the lookups that the host can check. Then the inputs that other indices come from."""
    lookups: dict[Node, list[tuple[Node, Interpreter]]] = {}
    needed: set[Node] = set()
    seen: set[tuple[Node, int]] = set()
    for node in program.nodes:
        if node.is_a(Lookup) and (key := (node.inputs[1], row_count(node))) not in seen:
            seen.add(key)
            if formula := _formula(node.inputs[1]):
                lookups.setdefault(formula.inputs[0], []).append((node, Interpreter(formula)))
            else:
                needed.add(node.inputs[1])
    for node in reversed(program.nodes):
        body = with_bodies(node.primitive.body) if isinstance(node.primitive, WithBody) else ()
        if node in needed or any(x.is_a(Lookup) for x in body):
            needed.update(x for x in node.inputs if not x.is_float)
    return lookups, {at for at, node in enumerate(program.inputs) if node in needed}


def options_for(name: str, options: Options, is_recorded: bool) -> Options:
    """Only kernels can be recorded, so a capture uses PTX on the reference device too."""
    if not is_recorded:
        return options
    if options.backend == "numpy" or options.float64:
        option = "float64=True" if options.float64 else 'backend="numpy"'
        raise ArgumentError(f"{name} runs with NumPy, which cannot be part of a graph. Load it without {option}.")
    return options._replace(backend="ptx")


def make(
    name: str,
    compile: Callable[[bool | None], Program],
    device: Device,
    options: Options,
    numbers: Sequence[int],
    pair: Pairing,
) -> Runner:
    """`compile` takes `tf32`, which is None for NumPy."""
    if options.backend == "ptx" or (device._driver.runs_machine_code and not (options.backend or options.float64)):
        from ricci.lang.gpu.machine import Unsupported

        try:
            return PtxRunner(name, compile(options.tf32), device, options.tf32, numbers, pair)
        except Unsupported as reason:
            remedy = 'To run it on the CPU, load it with backend="numpy", or set RICCI_DEVICE=cpu.'
            raise ArgumentError(f"{name} cannot be compiled for {device}, since {reason}. {remedy}") from None
    return NumPyRunner(name, compile(None), device, pair)
