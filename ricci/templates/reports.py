"""Where Adam's kernels report a step or a rate that is not valid, and the error that it becomes."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import sys

from ricci._base.exit_status import fail_at_exit
from ricci._core.device.device import Device
from ricci._core.device.disposal import call_after_synchronize, wait_sparing_captures
from ricci._core.memory.export import host_memory
from ricci.errors import ArgumentError, CudaError
from ricci.runtime.memory import pinned

BAD_STEP, BAD_RATE = 1, 2
_PROBLEMS = {
    BAD_STEP: "its array `step` held no whole number of 1 or more. Add 1 to it before the first call",
    BAD_RATE: "its array `lr` held no finite number of 0 or more. Mend the schedule",
}


class Report:
    """One word of pinned memory, which lasts as long as the process since any graph may have its address."""

    def __init__(self, device: Device) -> None:
        with device:
            self._memory = pinned(1, "uint32")
        self.device, self.address = device, self._memory.ptr
        self.word = ctypes.c_uint32.from_address(host_memory(self._memory)[0])

    def check(self) -> None:
        if self.word.value:
            wait_sparing_captures(self.device)  # or the same call's other launches could report again
            problem, self.word.value = _PROBLEMS.get(self.word.value), 0
            if problem:
                raise ArgumentError(f"adam: an earlier call changed nothing, because {problem}.")


reports: dict[Device, Report] = {}


def _check_after_wait(device: Device) -> None:
    if report := reports.get(device):
        report.check()


@atexit.register
def _report_at_exit() -> None:
    for device, report in list(reports.items()):
        try:
            with contextlib.suppress(CudaError):  # some other kernel has faulted
                wait_sparing_captures(device)
                report.check()
        except ArgumentError as error:
            fail_at_exit()
            with contextlib.suppress(AttributeError, OSError, ValueError):  # there may be no stderr left
                sys.stderr.write(f"ricci: an ArgumentError was never raised. {error}\n")


call_after_synchronize(_check_after_wait)
if hasattr(os, "register_at_fork"):  # where pinned memory may be unmapped
    os.register_at_fork(after_in_child=reports.clear)
