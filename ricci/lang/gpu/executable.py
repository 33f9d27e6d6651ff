"""A plan that is loaded on a device. Each call submits the same batch of launches, with that call's addresses."""

from __future__ import annotations

import operator
import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import ricci
from ricci import dtypes
from ricci._shelf import Shelf
from ricci.lang.gpu import compiler
from ricci.lang.gpu.faults import Faults
from ricci.lang.gpu.machine import Machine
from ricci.lang.gpu.plan import Kernel, Operand
from ricci.lang.ssa import Node, Program

_MOST_LOADERS = 16
_BFLOAT16, _SWIZZLE_128, _PROMOTE_128 = 9, 3, 2  # in the driver's enums for tensor maps
# Another library's captured graph may launch their kernels at any time.
_captured: set[Executable] = set()


def _load(kernel: Kernel, device: ricci.Device) -> ricci.Launcher:
    with device:
        loaded = ricci.load(kernel.ptx).kernel(kernel.name, kernel.signature)
        return loaded.configure(kernel.blocks, kernel.threads, shared=kernel.shared_bytes)


def _form(shape: tuple[int, ...], element: str, size: int) -> tuple[Any, ...]:
    dtype = dtypes.to_numpy(element)
    return shape, dtype, dtypes.code_of(dtype), size * dtype.itemsize


class Executable:
    def __init__(
        self,
        name: str,
        program: Program,
        device: ricci.Device,
        machine: Machine,
        numbers: Collection[int],
        heirs: Mapping[int, int],
    ) -> None:
        self.device, self.heirs = device, heirs
        # The driver compiles each kernel on a thread of its own, while the next is being written.
        loading: list[Future[ricci.Launcher]] = []
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_LOADERS)) as pool:
            self.plan = plan = compiler.cached_plan(
                program, machine, numbers, heirs, lambda kernel: loading.append(pool.submit(_load, kernel, device))
            )
        launchers = [each.result() for each in loading]
        reports = any(kind == "faults" for launch in plan.launches for kind, _ in launch.operands)
        with device:
            self.faults = Faults(name, program) if reports else None
        self.waits = tuple(tuple(launch.waits) for launch in plan.launches) if plan.has_branches else None

        fresh: dict[int, Node] = {at: node for at, node in enumerate(program.outputs) if at not in heirs}
        forms = [_form(node.shape, node.dtype, node.size) for node in fresh.values()]
        forms.append(_form((plan.arena_bytes or 1,), "uint8", plan.arena_bytes or 1))
        self.shelf = Shelf(device, ricci.Array, forms, self.faults.check if self.faults else None)
        self.heir_dtypes = {at: dtypes.to_numpy(program.outputs[at].dtype) for at in sorted(heirs)}

        # A call lays out all that launches take in one list, in this order.
        self.fixed = [*launchers, self.faults.record.ptr if self.faults else None]
        order: list[Operand] = [
            *(("kernel", at) for at in range(len(launchers))),
            ("faults", 0),
            *(("argument", at) for at in range(len(plan.alignments))),
            *(("result", at) for at in fresh),
            ("arena", 0),
            *(("scratch", at) for at in range(len(plan.scratch))),
            *(("map", at) for at in range(len(plan.maps))),
        ]
        self.places = places = {operand: at for at, operand in enumerate(order)}
        self.pickers = [
            operator.itemgetter(launch.kernel, places["arena", 0], *(places[kind, at] for kind, at in launch.operands))
            for launch in plan.launches
        ]
        self.scratch: tuple[int, Sequence[Any]] = 0, ()  # the latest arena's address, and those of its buffers

    def buffers(self, arena: ricci.Array) -> Sequence[Any]:
        start, addresses = self.scratch
        if start != arena.ptr:
            start = arena.ptr
            self.scratch = start, (addresses := [start + offset for offset, _ in self.plan.scratch])
        return addresses

    def run(self, arguments: list[Any], addresses: Sequence[int]) -> list[ricci.Array]:
        """Each argument is a number, or an array on the device that is dense and aligned."""
        if self.faults:
            self.faults.check()
        results = self.shelf.take()
        values = [*self.fixed, *arguments, *results, *self.buffers(results.pop())]
        if self.plan.maps:
            values += self.tensor_maps(values, addresses)
        batch = ricci.Batch()
        add = batch.add
        for pick in self.pickers:
            add(*pick(values))
        self.submit(batch)
        if self.shelf.was_captured:
            _captured.add(self)
        for at, dtype in self.heir_dtypes.items():
            results.insert(at, self.shelf.inherit(arguments[self.heirs[at]], dtype))
        return results

    def submit(self, batch: ricci.Batch) -> None:
        if self.waits:
            batch._submit_branches(self.waits)
        else:
            batch.submit()

    def tensor_maps(self, values: list[Any], addresses: Sequence[int]) -> list[ricci.TensorMap]:
        maps = []
        with self.device:
            for (kind, at), offset, extents, strides, box in self.plan.maps:
                holder = addresses[at] if kind == "argument" else values[self.places[kind, at]]
                address = (holder if isinstance(holder, int) else holder.ptr) + offset
                layout = extents, strides, box, (1, 1, 1)
                maps.append(ricci.create_tensor_map(_BFLOAT16, 3, address, *layout, 0, _SWIZZLE_128, _PROMOTE_128, 0))
        return maps
