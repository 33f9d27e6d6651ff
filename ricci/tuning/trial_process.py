"""The process in which candidates are tried. It gets a device, and answers each job with a time or an exception."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

from ricci._core.device.device import Device
from ricci._core.launch.library import Library
from ricci.errors import CudaError, RicciError
from ricci.profiler.benchmark import measure
from ricci.profiler.profile import Profile
from ricci.runtime import memory
from ricci.tracing import _reading
from ricci.tracing._plan import Plan
from ricci.tracing.steps import Region, Regions, Step
from ricci.tuning.trials import Fault, Job, Span, Unavailable

_MARGIN = 1 << 16  # around each array, in which a stray write is seen although it does not fault
_MARGIN_BYTE = 0xA5
_ALIGNMENT = 256
_OUT_OF_MEMORY = 2


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            start, before = merged.pop()
            end = max(end, before)
        merged.append((start, end))
    return merged


def _loaded(step: Step, libraries: list[Library], on: Device) -> Step:
    number, entry, counts_clusters = step.function
    function = libraries[number].function(on, entry, False, False)
    function.grid_counts_clusters = counts_clusters
    _reading.check_shape(function, step.shape, step.name)
    return step._replace(function=function)


class _Trial:
    """A candidate's steps on a copy of its memory."""

    def __init__(self, job: Job, contents: Mapping[Span, Any], on: Device) -> None:
        regions = []
        self.buffers: list[memory.Array] = []
        self.margins: list[memory.Array] = []
        self.originals: list[tuple[memory.Array, memory.Array]] = []
        for start, end in _merged(contents):
            offset = _MARGIN + start % _ALIGNMENT
            padded = memory.empty(offset + end - start + _MARGIN, "uint8").fill(_MARGIN_BYTE)
            regions.append(Region(start, end, len(self.buffers), offset))
            self.buffers.append(padded)
            self.margins += padded[:offset], padded[-_MARGIN:]
            for (low, high), values in contents.items():
                if values is not None and start <= low < end:
                    self.originals.append((padded[offset + low - start : offset + high - start], memory.array(values)))
        libraries = [Library(on._driver, code) for code, _ in job.codes]
        for library, (_, entry) in zip(libraries, job.codes, strict=True):
            library.load(entry)
        for number, name, values in job.variables:
            if variable := libraries[number].variable(on, name):
                self.originals.append((_reading.whole(variable), memory.array(values)))
        steps = [_loaded(step, libraries, on) if step.function else step for step in job.steps]
        self.plan = Plan(on, steps, Regions(regions), ["an array"] * len(self.buffers), [], 0)

    def restore(self) -> None:
        for array, original in self.originals:
            array.copy_from(original)

    def run(self) -> None:
        self.plan.run(self.buffers)

    def require_intact_margins(self) -> None:
        if any((each.numpy() != _MARGIN_BYTE).any() for each in self.margins):
            raise Fault("it writes outside its arrays")


def _time(trial: _Trial, job: Job) -> float:
    """The kernels' own durations. Unless CUPTI reports each, events also count the gaps around them."""
    trial.restore()
    trial.run()
    trial.require_intact_margins()
    if not job.is_timed:
        return 0
    with contextlib.ExitStack() as stack:
        try:
            profile = stack.enter_context(Profile())
        except RicciError:
            profile = None
        timing = measure(trial.run, None, 0, True, trial.restore)
    kernels = profile.kernels if profile else []
    launches = timing.rounds * sum(step.function is not None for step in job.steps)
    is_whole = sum(each.count for each in kernels) >= launches > 0
    return sum(each.total_us for each in kernels) / timing.rounds if is_whole else timing.median_us


def _answers(requests: BinaryIO) -> Iterator[object]:
    try:
        on = pickle.load(requests)
        on.memory_info()  # which makes the context
    except RicciError as error:
        yield str(error)
        return
    yield None
    lasting: dict[Span, Any] = {}
    with on, contextlib.suppress(EOFError):
        while True:
            job = pickle.load(requests)
            lasting |= job.lasting
            yield _answer(job, lasting | job.passing, on)


def _answer(job: Job, contents: Mapping[Span, Any], on: Device) -> float | Exception:
    try:
        return _time(_Trial(job, contents, on), job)
    except Fault as fault:
        return fault
    except Exception as error:
        is_fault = isinstance(error, CudaError) and error.code != _OUT_OF_MEMORY
        return Fault(str(error)) if is_fault else Unavailable(f"a second process failed: {error}")


if __name__ == "__main__":
    with open(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # or what the kernels print would get among the replies
        for reply in _answers(sys.stdin.buffer):
            pickle.dump(reply, replies)
            replies.flush()
