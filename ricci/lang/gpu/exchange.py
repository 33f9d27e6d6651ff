"""Holds a group's buckets on one device, and queues their sums.

All functions share that memory, so their sums run in the order of the calls, whatever their streams.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ricci._core.device.device import Active, Device
from ricci._core.device.recorder import TracerBase, find_recorder
from ricci._core.device.stream import Stream
from ricci._core.launch.batch import Batch
from ricci._core.launch.library import Function
from ricci._core.launch.subgraph import Subgraph
from ricci._core.memory.output_pool import wait_for
from ricci.errors import ArgumentError
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu import nccl
from ricci.lang.gpu.recording import unrecorded
from ricci.lang.gpu.watchdog import Watchdog
from ricci.lang.ir.ranks import Claims, Ranks
from ricci.lang.ir.ssa import Type
from ricci.runtime import memory

_ALIGNMENT = 256
_MAX_SUBGRAPHS = 1024
Bucket = tuple[int, Type]  # with its offset
_exchanges: dict[tuple[Ranks, Device], Exchange] = {}


def laid_out(types: Sequence[Type]) -> list[Bucket]:
    sizes = (_end((0, each)) for each in types)
    return list(zip(itertools.accumulate((x + -x % _ALIGNMENT for x in sizes), initial=0), types, strict=False))


def _end(bucket: Bucket) -> int:
    offset, (dtype, (count,)) = bucket
    return offset + count * DTYPES[dtype].itemsize


def exchange_for(ranks: Ranks, device: Device) -> Exchange:
    with ranks.lock:
        if (ranks, device) not in _exchanges:
            kind = NcclExchange if device._driver.runs_machine_code else HostExchange
            _exchanges[ranks, device] = kind(ranks, device)
        return _exchanges[ranks, device]


class Exchange:
    def __init__(self, ranks: Ranks, device: Device) -> None:
        self.ranks, self.device = ranks, device
        with device, unrecorded():
            self.memory = memory.empty(0, "uint8")

    def grow(self, buckets: Sequence[Bucket]) -> bool:
        if is_short := self.memory.nbytes < _end(buckets[-1]):
            with self.device, unrecorded():
                self.memory = memory.zeros(_end(buckets[-1]), "uint8")
        return is_short

    def prepare(self, buckets: Sequence[Bucket], claims: Claims) -> None:
        """Comes first in each call, and may move the memory."""
        raise NotImplementedError

    def queue(self, batch: Batch, bucket: Bucket) -> None:
        raise NotImplementedError

    def mark(self, batch: Batch) -> None:
        """Queues one launch, as the start or the end of a sum."""

    @contextlib.contextmanager
    def submitting(self, claims: Claims) -> Iterator[None]:
        yield


class HostExchange(Exchange):
    """For PTX on the reference device, where the batch so far runs before each sum."""

    def prepare(self, buckets: Sequence[Bucket], claims: Claims) -> None:
        if find_recorder() is not None:
            raise ArgumentError("On the CPU, a sum over the ranks cannot be part of a graph. Call it outside.")
        self.grow(buckets)
        self.ranks.agree(claims)

    def queue(self, batch: Batch, bucket: Bucket) -> None:
        batch.submit()
        part = self.memory[bucket[0] : _end(bucket)].view(DTYPES[bucket[1].dtype].numpy_name)
        self.ranks.add_up(values := part.numpy())
        part.copy_from(values)


class NcclExchange(Exchange):
    """NCCL's ranks must capture together. So all that it keeps changes only in calls that they have agreed on."""

    def __init__(self, ranks: Ranks, device: Device) -> None:
        nccl.library()
        super().__init__(ranks, device)
        self.watchdog = Watchdog(ranks, device)
        self.subgraphs: dict[Bucket, Function] = {}
        self.progress = 0  # counts captures and calls

    def prepare(self, buckets: Sequence[Bucket], claims: Claims) -> None:
        if isinstance(find_recorder(), TracerBase):
            raise ArgumentError("A sum over the ranks cannot be part of an operator. Call the function directly.")
        if all(bucket in self.subgraphs for bucket in buckets):
            return
        self.ranks.agree(claims, self.progress)
        communicator = self.watchdog.communicator or self.connect()
        wait_for(self.memory)
        if len(self.subgraphs) > _MAX_SUBGRAPHS:
            self.subgraphs.clear()
        # Other functions' sums move with the memory now, since their next call may be inside a capture.
        wanted = [*self.subgraphs, *buckets]
        if self.grow(buckets):
            self.subgraphs.clear()
        self.ranks.agree(claims, self.progress)  # or a rank that had no memory would leave the others inside NCCL
        for offset, type in (bucket for bucket in wanted if bucket not in self.subgraphs):
            queue = functools.partial(communicator.all_sum, self.memory.ptr + offset, type.shape[0], type.dtype)
            self.subgraphs[offset, type] = self.captured(queue)
            self.progress += 1

    def captured(self, queue: Callable[[int], None]) -> Function:
        """It runs once first, on whatever the bucket holds, since NCCL connects the ranks at a sum's first use."""
        with self.watchdog.watching(), self.device, unrecorded():
            wait_for(self.memory)
            stream = Stream()
            with Active(self.device):
                queue(stream.handle)
            stream.synchronize()
            return Function(self.device, 0, None, Subgraph(self.device, queue))

    def connect(self) -> nccl.Communicator:
        position = self.ranks.position
        unique_id = np.array(bytearray(nccl.ID_BYTES if position else nccl.unique_id()))
        self.ranks.add_up(unique_id)
        with self.watchdog.watching(), Active(self.device):
            self.watchdog.communicator = nccl.Communicator(unique_id.tobytes(), len(self.ranks.members), position)
        return self.watchdog.communicator

    def queue(self, batch: Batch, bucket: Bucket) -> None:
        batch._add_subgraph(self.subgraphs[bucket], "all_sum")

    def mark(self, batch: Batch) -> None:
        self.watchdog.mark(batch, self.memory)

    @contextlib.contextmanager
    def submitting(self, claims: Claims) -> Iterator[None]:
        """The agreement comes last, since a rank that raised after it would leave the others' GPUs waiting."""
        self.ranks.agree(claims, self.progress)
        yield
        self.progress += 1
