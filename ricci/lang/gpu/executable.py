"""A plan that is loaded on a device. Each call submits the same batch of launches, with that call's addresses."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ricci import dtypes
from ricci._core.device.device import Device
from ricci._core.launch.batch import Batch
from ricci._core.launch.tensor_map import TensorMap, create_tensor_map
from ricci._core.memory.output_pool import OutputPool, keep_if_captured, wait_for
from ricci.lang.gpu import compiler, faults
from ricci.lang.gpu.loading import Loader
from ricci.lang.gpu.machine import Machine
from ricci.lang.gpu.plan import Operand
from ricci.lang.ir.ssa import Node, Program
from ricci.runtime.memory import Array

# Values of the driver's enums for tensor maps.
_BFLOAT16, _INTERLEAVE_NONE, _SWIZZLE_128, _L2_PROMOTION_128, _FILL_ZEROS = 9, 0, 3, 2, 0


def _form(shape: tuple[int, ...], element: str, size: int) -> tuple[Any, ...]:
    dtype = dtypes.to_numpy(element)
    return shape, dtype, dtypes.code_of(dtype), size * dtype.itemsize


class Executable:
    def __init__(
        self,
        name: str,
        program: Program,
        device: Device,
        machine: Machine,
        numbers: Collection[int],
        donated_outputs: Mapping[int, int],
    ) -> None:
        self.device, self.donated_outputs = device, donated_outputs
        loader = Loader(device)
        try:
            self.plan = plan = compiler.cached_plan(program, machine, numbers, donated_outputs, loader.add)
            launchers = loader.finish()
        finally:
            loader.cancel()
        reports = any(kind == "faults" for launch in plan.launches for kind, _ in launch.operands)
        self.pending = faults.Pending()
        self.sites = faults.Sites(name, program, donated_outputs, self.pending) if reports else None
        self.waits = tuple(tuple(launch.waits) for launch in plan.launches) if plan.has_branches else None

        fresh: dict[int, Node] = {at: node for at, node in enumerate(program.outputs) if at not in donated_outputs}
        forms = [_form(node.shape, node.dtype, node.size) for node in fresh.values()]
        forms.append(_form((plan.arena_bytes or 1,), "uint8", plan.arena_bytes or 1))
        self.pool = OutputPool(device, Array, forms)
        self.donated_dtypes = {at: dtypes.to_numpy(program.outputs[at].dtype) for at in sorted(donated_outputs)}

        # Each call puts every launch argument in one list, in this order. A picker takes one launch's from it.
        self.fixed = [*launchers, self.sites and self.sites.serial]
        order: list[Operand] = [
            *(("kernel", at) for at in range(len(launchers))),
            ("serial", 0),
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

    def buffers(self, arena: Array) -> Sequence[Any]:
        start, addresses = self.scratch
        if start != arena.ptr:
            start = arena.ptr
            self.scratch = start, (addresses := [start + offset for offset, _ in self.plan.scratch])
        return addresses

    def run(self, arguments: list[Any], addresses: Sequence[int], is_synchronous: bool) -> list[Array]:
        """Each argument is a number, or an array on the device that is dense and aligned.

        With `is_synchronous`, it waits to see whether an index was wrong.
        """
        record = faults.record_for(self.device, self.sites)
        results = self.pool.take(record.check if record else None)
        arena = results.pop()
        values = [*self.fixed, record and record.address, *arguments, *results, arena, *self.buffers(arena)]
        if self.plan.maps:
            values += self.tensor_maps(values, addresses)
        batch = Batch()
        add = batch.add
        for pick in self.pickers:
            add(*pick(values))
        if self.waits:
            batch._submit_branches(self.waits)
        else:
            batch.submit()
        # A captured graph must keep both alive, since the kernels hold only an address and a serial.
        if record and self.sites and not keep_if_captured(arena, (record, self.sites)):
            if is_synchronous or record.is_late:
                wait_for(arena)
                record.check(is_synchronous=True)
            elif self.donated_outputs:
                self.pending[record] = arguments, results
        # Another library's arrays may have chosen the stream, and the arena knows which.
        for at, dtype in self.donated_dtypes.items():
            results.insert(at, self.pool.reuse_donated(arguments[self.donated_outputs[at]], dtype, arena))
        return results

    def release_spares(self) -> None:
        self.pool.clear()
        self.pending.clear()

    def tensor_maps(self, values: list[Any], addresses: Sequence[int]) -> list[TensorMap]:
        maps = []
        with self.device:
            for (kind, at), offset, extents, strides, box in self.plan.maps:
                holder = addresses[at] if kind == "argument" else values[self.places[kind, at]]
                address = (holder if isinstance(holder, int) else holder.ptr) + offset
                layout = extents, strides, box, (1, 1, 1)
                modes = _INTERLEAVE_NONE, _SWIZZLE_128, _L2_PROMOTION_128, _FILL_ZEROS
                maps.append(create_tensor_map(_BFLOAT16, len(extents), address, *layout, *modes))
        return maps
