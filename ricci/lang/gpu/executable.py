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
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu import compiler, faults, recording
from ricci.lang.gpu.collectives import bucket_type, part_offsets
from ricci.lang.gpu.exchange import Exchange, exchange_for, laid_out
from ricci.lang.gpu.loading import Loader
from ricci.lang.gpu.machine import Machine
from ricci.lang.gpu.plan import Operand
from ricci.lang.gpu.unrolling import Unrolled
from ricci.lang.ir.primitives.base import with_bodies
from ricci.lang.ir.primitives.collectives import claims_of, ranks_of
from ricci.lang.ir.primitives.effects import Extern
from ricci.lang.ir.ssa import Node, Program, Type
from ricci.runtime.memory import Array

# Values of the driver's enums for tensor maps.
_BFLOAT16, _TFLOAT32, _INTERLEAVE_NONE, _L2_PROMOTION_128, _FILL_ZEROS = 9, 11, 0, 2, 0
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}


def _form(shape: tuple[int, ...], element: str, size: int) -> tuple[Any, ...]:
    dtype = dtypes.to_numpy(DTYPES[element].numpy_name)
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
        unrolled = Unrolled(plan)
        launches, self.maps, self.windows = unrolled.launches, unrolled.maps, list(unrolled.windows)
        reports = any(kind == "faults" for launch in launches for kind, _ in launch.operands)
        self.pending = faults.Pending()
        self.sites = faults.Sites(name, program, donated_outputs, self.pending) if reports else None
        nodes, self.launches = with_bodies(program), launches
        sums = list(dict.fromkeys(launch.kernel for launch in launches if launch.kind == "all_sum"))
        self.exchange = exchange_for(ranks, device) if (ranks := ranks_of(program)) else None
        self.buckets = dict(zip(sums, laid_out([bucket_type(nodes, at) for at in sums]), strict=True))
        self.parts = {at: self.buckets[site][0] + x for site in sums for at, x in part_offsets(nodes, site).items()}
        # Buckets can be of one size, and their order comes from the plan, which depends on the GPU and on donation.
        numbers_of = {site: number for number, site in enumerate(sorted(sums))}
        sent = (f"sends bucket {numbers_of[site]}, of {type}, next" for site, (_, type) in self.buckets.items())
        self.claims = (*claims_of(name, program, "NCCL" if device._driver.runs_machine_code else "PTX"), *sent)
        self.externs = {at: (nodes[x.kernel], x.operands) for at, x in enumerate(launches) if x.kind == "extern"}

        # Sums overlap other work only as branches. On the reference device they cut the batch into pieces.
        has_branches = not self.externs and (device._driver.runs_machine_code if sums else plan.has_branches)
        self.waits = tuple(tuple(launch.waits) for launch in launches) if has_branches else None

        fresh: dict[int, Node] = {at: node for at, node in enumerate(program.outputs) if at not in donated_outputs}
        forms = [_form(node.shape, node.dtype, node.size) for node in fresh.values()]
        forms.append(_form((plan.arena_bytes or 1,), "u8", plan.arena_bytes or 1))
        self.pool = OutputPool(device, Array, forms)
        self.donations = [
            (at, position, _form((), program.outputs[at].dtype, 1)[1])
            for at, position in sorted(donated_outputs.items())
        ]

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
            *(("window", at) for at in range(len(self.windows))),
            *(("bucket", at) for at in self.parts),
            *(("map", at) for at in range(len(self.maps))),
        ]
        self.places = places = {operand: at for at, operand in enumerate(order)}
        self.pickers = [
            operator.itemgetter(launch.kernel, places["arena", 0], *(places[kind, at] for kind, at in launch.operands))
            for launch in launches
            if launch.kind == "kernel"
        ]
        self.scratch: tuple[int, Sequence[Any]] = (
            0,
            (),
        )  # the latest arena's address, and those of its buffers and windows

    def buffers(self, arena: Array) -> Sequence[Any]:
        start, addresses = self.scratch
        if start != arena.ptr:
            start = arena.ptr
            buffers = [start + offset for offset, _ in self.plan.scratch]
            self.scratch = start, (addresses := buffers + [buffers[at] + offset for at, offset in self.windows])
        return addresses

    def run(self, arguments: list[Any], addresses: Sequence[int], is_synchronous: bool) -> list[Array]:
        """Each argument is a number, or an array on the device that is dense and aligned.

        With `is_synchronous`, it waits to see whether an index was wrong.
        """
        record = faults.record_for(self.device, self.sites)
        results = self.pool.take(record.check if record else None)
        arena = results.pop()
        values = [*self.fixed, record and record.address, *arguments, *results, arena, *self.buffers(arena)]
        if self.exchange:
            self.submit_together(self.exchange, values, addresses, arena)
        else:
            self.submit(self.queued(values, addresses, arena))
        # A captured graph must keep both alive, since the kernels hold only an address and a serial.
        if record and self.sites and not keep_if_captured(arena, (record, self.sites)):
            if is_synchronous or record.is_late:
                wait_for(arena)
                record.check(is_synchronous=True)
            elif self.donated_outputs:
                self.pending[record] = arguments, results
        # Another library's arrays may have chosen the stream, and the arena knows which.
        self.pool.add_donated(results, arguments, self.donations, arena)
        return results

    def queued(self, values: list[Any], addresses: Sequence[int], arena: Array) -> Batch:
        if self.maps:
            values += self.tensor_maps(values, addresses)
        batch = Batch()
        add = batch.add
        if self.externs or self.exchange:
            self.queue_in_turn(batch, values, arena)
        else:
            for pick in self.pickers:
                add(*pick(values))
        return batch

    def submit(self, batch: Batch) -> None:
        if self.waits:
            batch._submit_branches(self.waits)
        else:
            batch.submit()

    def submit_together(self, exchange: Exchange, values: list[Any], addresses: Sequence[int], arena: Array) -> None:
        with exchange.ranks.lock:
            exchange.prepare(list(self.buckets.values()), self.claims)
            start = exchange.memory.ptr
            batch = self.queued(values + [start + offset for offset in self.parts.values()], addresses, arena)
            with exchange.submitting(self.claims):
                self.submit(batch)

    def queue_in_turn(self, batch: Batch, values: list[Any], arena: Array) -> None:
        def array(operand: Operand, type: Type) -> Any:
            value, (shape, dtype, code, _) = values[self.places[operand]], _form(type.shape, type.dtype, 0)
            if isinstance(value, int):
                return arena._retyped(value - arena.ptr, shape, dtype, code)
            # Another library's array is borrowed as a donated one is, so that `launch` sees only Ricci's.
            own = value if isinstance(value, Array) else self.pool.reuse_donated(value, dtype, arena)
            return own._retyped(0, shape, dtype, code)

        pickers = iter(self.pickers)
        for at, launch in enumerate(self.launches):
            if launch.kind == "kernel":
                batch.add(*next(pickers)(values))
            elif self.exchange and launch.kind == "mark":
                self.exchange.mark(batch)
            elif self.exchange and launch.kind == "all_sum":
                self.exchange.queue(batch, self.buckets[launch.kernel])
            else:
                node, operands = self.externs[at]
                assert isinstance(node.primitive, Extern)
                count, types = len(node.inputs), [*(x.type for x in node.inputs), *node.results]
                arrays = list(map(array, operands[:count] + operands[count + 1 :], types))
                recording.queue_extern(batch, node.primitive, arrays, arena)

    def release_spares(self) -> None:
        self.pool.clear()
        self.pending.clear()

    def tensor_maps(self, values: list[Any], addresses: Sequence[int]) -> list[TensorMap]:
        maps = []
        with self.device:
            for (kind, at), offset, extents, strides, box, swizzle, is_tf32 in self.maps:
                holder = addresses[at] if kind == "argument" else values[self.places[kind, at]]
                address = (holder if isinstance(holder, int) else holder.ptr) + offset
                layout = len(extents), address, extents, strides, box, (1,) * len(extents)
                modes = _INTERLEAVE_NONE, _SWIZZLES[swizzle], _L2_PROMOTION_128, _FILL_ZEROS
                maps.append(create_tensor_map(_TFLOAT32 if is_tf32 else _BFLOAT16, *layout, *modes))
        return maps
