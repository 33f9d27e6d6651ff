"""The device's queue. One thread runs each task when something waits for it, and not before.

A program that forgets to wait so reads stale data, as it may on a GPU.
"""

from __future__ import annotations

import itertools
import os
import queue
import threading
import time
import traceback

from ricci.errors import CudaError
from ricci.reference.checks import streams as order
from ricci.tools.cudart import entries, outcome
from ricci.tools.cudart.entries import Origin
from ricci.tools.cudart.status import Refusal, Status

# After so long, a task runs unasked, since the host may be waiting for a flag or a callback without telling us.
_PATIENCE_SECONDS = 1.0
# A GPU's queue is bounded too.
_MAX_PENDING = 4096
_HOST = "host"


class Work:
    """What a stream or a graph's node does. This base does nothing, and only marks a point in time."""

    node_type = 5  # cudaGraphNodeType
    is_launch = False
    origin: Origin | None = None
    runs_after_faults = False

    def issue(self, after: list[Task]) -> Task:
        if not entries.device_process:
            entries.device_process = os.getpid()
            threading.Thread(target=_serve, name="ricci device", daemon=True).start()
        return Task(self, after)

    def run(self, task: Task) -> None:
        pass


class Task:
    """One run of some work, after other tasks."""

    _serials = itertools.count()

    def __init__(self, work: Work, after: list[Task]) -> None:
        self.serial = next(self._serials)
        self.work: Work | None = work  # None once it has run
        self.after = after
        # To the checker, each chain of tasks is a stream.
        self.chain: int = self.serial
        self.is_continued = False
        if after and not after[0].is_continued:
            self.chain, after[0].is_continued = after[0].chain, True
        # What is known to be over: at first what the host has waited for, and in the end this task too.
        self.point = order.point(_HOST)
        self.follows_launch = bool(after and after[0].work and after[0].work.is_launch)
        # When it would have ended, had it started as early as it could. Events report this.
        self.time = self.issued = time.perf_counter()
        _pending[self.serial] = self

    def _run(self) -> None:
        global running
        assert self.work is not None
        started, running = time.perf_counter(), self.work.origin
        for each in (self, *self.after):
            order.wait(self.chain, each.point)
        try:
            if not outcome.fault or self.work.runs_after_faults:
                self.work.run(self)
        except (CudaError, Refusal) as error:
            outcome.fault = error.code if error.code != 999 else Status.LAUNCH_FAILURE
            outcome.fail(f"{self.work.origin}: {error}")
        self.time = max([self.issued, *(each.time for each in self.after)]) + time.perf_counter() - started
        self.point = order.points.pop(self.chain, {})
        self.work, self.after = None, []
        del _pending[self.serial]


_pending: dict[int, Task] = {}
_requests: queue.SimpleQueue[tuple[list[Task], threading.Event]] = queue.SimpleQueue()
running: Origin | None = None


def tell_host(task: Task) -> None:
    """Notes that the host may know, from now on, that all before this running task is over."""
    order.wait(_HOST, order.point(task.chain))


def make_room() -> None:
    if len(_pending) > _MAX_PENDING:
        finish(pending())


def pending() -> list[Task]:
    return list(_pending.values())


def finish(tasks: list[Task], seconds: float | None = None) -> None:
    """Runs these tasks, and those that they come after. Other threads may make calls meanwhile."""
    if any(each.work for each in tasks):
        _requests.put((tasks, done := threading.Event()))
        entries.lock.release()
        done.wait(seconds)
        entries.lock.acquire()


def wait(tasks: list[Task], is_query: bool = False) -> None:
    """What a program's wait does. A query gives up soon, since the work may be waiting for the host."""
    finish(tasks, _PATIENCE_SECONDS / 4 if is_query else None)
    if any(each.work for each in tasks):
        raise Refusal("", Status.NOT_READY)
    for each in tasks:
        order.wait(_HOST, each.point)
    if not _pending:  # Until then, what was issued before this wait must still be compared with these tasks.
        order.wait_on_host(order.point(_HOST))
    if outcome.fault:
        raise Refusal("", outcome.fault)


def _serve() -> None:
    entries.caller().is_device = True
    try:
        while True:
            try:
                wanted, done = _requests.get(timeout=_PATIENCE_SECONDS / 4)
            except queue.Empty:
                wanted, done = [], threading.Event()
            deadline = time.perf_counter() - _PATIENCE_SECONDS
            overdue = itertools.takewhile(lambda each: each.issued < deadline, pending())  # noqa: B023
            for task in _with_earlier([*wanted, *overdue]):
                task._run()
            done.set()
    except BaseException:
        outcome.stop(f"the device failed inside Ricci.\n{traceback.format_exc()}")


def _with_earlier(tasks: list[Task]) -> list[Task]:
    found: dict[int, Task] = {}
    while tasks:
        task = tasks.pop()
        if task.work and task.serial not in found:
            found[task.serial] = task
            tasks += task.after
    return [found[serial] for serial in sorted(found)]
