"""Where kernels report an index that is out of range, and the error that it becomes.

Each thread has one record on each device, for all functions. So any later call finds it, and no other thread's does.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref

import numpy as np

import ricci
from ricci._core.device.disposal import wait_sparing_captures
from ricci.errors import OutOfRange
from ricci.lang.evaluate import out_of_range
from ricci.lang.ssa import Program

_serials = itertools.count(1)
_sites: weakref.WeakValueDictionary[int, Sites] = weakref.WeakValueDictionary()


class Sites:
    """The lookups of one compiled function, whose kernels report its serial."""

    def __init__(self, name: str, program: Program, donates: bool) -> None:
        self.name, self.nodes, self.donates = name, program.nodes, donates
        self.serial = next(_serials)
        _sites[self.serial] = self

    def error(self, node: int, index: int, position: int, is_prompt: bool) -> OutOfRange:
        lookup = self.nodes[node]
        place = [int(each) for each in np.unravel_index(position, lookup.inputs[1].shape)]
        when = "" if is_prompt else f"\nThis was in an earlier call of {self.name}, whose results are not valid."
        return out_of_range(lookup, index, place, when + "\nThe arrays donated to that call are lost." * self.donates)


class Record:
    def __init__(self, device: ricci.Device) -> None:
        with device:
            self.memory = ricci.pinned(4, "int32")
        # The function's serial, the node's position, the index, and its position. The host reads it without waiting.
        self.words, self.address = np.asarray(self.memory).data, self.memory.ptr
        self.latest: Sites | None = None  # kept, since its function may be gone before the report is read
        device._check_after_wait = check_thread

    def check(self, is_prompt: bool = False) -> None:
        """Raises once for whatever has been reported. `is_prompt` if only the call at hand can have done that."""
        if not self.words[0]:
            return
        wait_sparing_captures(self.memory.device)  # or the same kernel could report again
        serial, node, index, position = self.words.tolist()
        self.words[0] = 0
        if sites := _sites.get(serial):
            raise sites.error(node, index, position, is_prompt)
        if serial:
            raise OutOfRange(f"The index {index} was outside its axis, in a call of a function that is now gone.")


class _Local(threading.local):
    def __init__(self) -> None:
        self.records: dict[ricci.Device, Record] = {}


_local = _Local()
if hasattr(os, "register_at_fork"):  # where pinned memory may be unmapped
    os.register_at_fork(after_in_child=lambda: _local.records.clear())


def record_for(device: ricci.Device, sites: Sites | None) -> Record | None:
    """This thread's, checked. One is made only for a function that can report."""
    record = _local.records.get(device)
    if record:
        record.check()
    if sites:
        record = record or _local.records.setdefault(device, Record(device))
        record.latest = sites
    return record


def check_thread(device: ricci.Device) -> None:
    record_for(device, None)
