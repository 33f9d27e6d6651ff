"""Where kernels report an index that is out of range, and the error that it becomes.

Each thread has one record on each device, for all functions. So any later call finds it, and no other thread's does.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from ricci._base.exit_status import fail_at_exit
from ricci._base.locks import Lock
from ricci._core.device.device import Device
from ricci._core.device.disposal import call_after_synchronize, wait_sparing_captures
from ricci._core.memory.output_pool import reopen
from ricci.errors import CudaError, OutOfRange
from ricci.lang.gpu.recording import unrecorded
from ricci.lang.ir.primitives.base import with_bodies
from ricci.lang.ir.primitives.collectives import AllSum
from ricci.lang.ir.primitives.lookups import out_of_range
from ricci.lang.ir.ssa import Program
from ricci.runtime import memory
from ricci.runtime.memory import Array

_serials = itertools.count(1)
# Not a WeakValueDictionary, whose callback is Python code, in which a Ctrl-C would be lost.
_sites: dict[int, weakref.ref[Sites]] = {}
_records: list[Record] = []  # they outlive their threads, whose kernels may report later
_lock = Lock()


class Pending(dict["Record", tuple[list[Any], list[Array]]]):
    """The arguments and results of each thread's latest call of a function that donates, while it may still report."""


class Sites:
    """The lookups of one compiled function, whose kernels report its serial."""

    def __init__(self, name: str, program: Program, donated_outputs: Mapping[int, int], pending: Pending) -> None:
        self.name, self.nodes, self.donated_outputs = name, with_bodies(program), donated_outputs
        self.pending = weakref.ref(pending)  # its arrays must go with the function, which this may outlive
        self.serial = next(_serials)
        _sites[self.serial] = weakref.ref(self, functools.partial(_sites.pop, self.serial))

    def error(self, node: int, index: int, position: int, is_synchronous: bool) -> OutOfRange:
        lookup = self.nodes[node]
        when = "" if is_synchronous else f"\nThis was in an earlier call of {self.name}, whose results are not valid."
        kept = "\nThat call left its donated arrays unchanged." if self.donated_outputs else ""
        if lookup.is_a(AllSum):
            return OutOfRange(f"Another rank had an index outside its axis. Its own error says which.{when}{kept}")
        place = [int(each) for each in np.unravel_index(position, lookup.inputs[1].shape)]
        return out_of_range(lookup, index, place, when + kept)

    def end_donation(self, record: Record, has_failed: bool) -> None:
        """Forgets the call. If it failed, reopens its donated arrays, since the caller may have dropped the results."""
        if (pending := self.pending()) and (call := pending.pop(record, None)) and has_failed:
            for output, position in self.donated_outputs.items():
                reopen(call[0][position], call[1][output])


class Record:
    def __init__(self, device: Device) -> None:
        # The function's serial, the node's position, the index, and its position. The host reads it without waiting.
        with device, unrecorded():
            self.memory = memory.pinned(4, "int32")
            self.words, self.address = np.asarray(self.memory).data, self.memory.ptr
        self.device, self.thread = device, threading.current_thread()
        self.is_late = not threading.main_thread().is_alive()  # the exit handler may have run, so calls must wait
        self.latest: Sites | None = None  # kept, since its function may be gone before the report is read

    def check(self, is_synchronous: bool = False) -> None:
        """Raises once for whatever has been reported. `is_synchronous` says that the current call reported it."""
        if not self.words[0]:
            return
        with unrecorded():
            wait_sparing_captures(self.device)  # or the same kernel could report again
        serial, node, index, position = self.words.tolist()
        if not serial:  # another thread has raised it
            return
        error = OutOfRange(f"The index {index} was outside its axis, in a call of a function that is now gone.")
        if (reference := _sites.get(serial)) and (sites := reference()):
            error = sites.error(node, index, position, is_synchronous)
            sites.end_donation(self, has_failed=not is_synchronous)
        self.words[0] = 0
        try:
            raise error
        finally:
            del error  # or its traceback would keep the callers' arrays in a cycle


class _Local(threading.local):
    def __init__(self) -> None:
        self.records: dict[Device, Record] = {}


_local = _Local()


def record_for(device: Device, sites: Sites | None) -> Record | None:
    """This thread's record, once any error in it has been raised. Only a function with lookups makes one."""
    record = _local.records.get(device)
    if record and record.words[0]:
        record.check()
    if sites:
        record = record or _local.records.setdefault(device, _unused_record(device))
        record.latest = sites
    return record


def _unused_record(device: Device) -> Record:
    with _lock:
        for record in _records:
            if record.device is device and not (record.thread.is_alive() or record.words[0]):
                record.thread = threading.current_thread()
                return record
        if not _records and multiprocessing.parent_process():  # a forked worker ends without its exit handlers
            multiprocessing.util.Finalize(None, _report_at_exit, exitpriority=0)
        _records.append(record := Record(device))
        return record


def _check_after_wait(device: Device) -> None:
    if (record := record_for(device, None)) and record.latest:
        record.latest.end_donation(record, has_failed=False)


call_after_synchronize(_check_after_wait)


@atexit.register
def _report_at_exit() -> None:
    for record in _records:
        record.is_late = True
        try:
            with contextlib.suppress(CudaError):  # some other kernel has faulted
                wait_sparing_captures(record.device)
                record.check()
        except OutOfRange as error:
            fail_at_exit()
            with contextlib.suppress(AttributeError, OSError, ValueError):  # there may be no stderr left
                sys.stderr.write(f"ricci: an IndexError was never raised. {error}\n")


def _forget_records() -> None:
    _local.records.clear()
    _records.clear()


if hasattr(os, "register_at_fork"):  # where pinned memory may be unmapped
    os.register_at_fork(after_in_child=_forget_records)
