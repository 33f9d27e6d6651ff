"""One search: compiles the candidates, tries each, checks that they agree, and times them."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import textwrap
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ricci._base.wording import callers_level, counted
from ricci._core.device.device import Device
from ricci.errors import ArgumentError, CudaError, PtxError
from ricci.profiler.benchmark import measure
from ricci.runtime import host
from ricci.tracing.steps import Kind
from ricci.tracing.trace import Trace
from ricci.tuning import identity
from ricci.tuning.agreement import Agreement, Result
from ricci.tuning.progress import Progress
from ricci.tuning.snapshot import Snapshot
from ricci.tuning.survey import Contents, Escort, Survey
from ricci.tuning.trials import Fault, Trials, Unavailable

_MAX_THREADS = 16
_REASON_LENGTH = 500
_FINALISTS, _FINALISTS_MARGIN = 4, 1.2  # these are timed again, since a GPU's clock takes a while to rise
_HELD_BYTES = 1 << 30  # of results that are kept, so that no candidate finds the last one's in its new arrays
Outcome = float | str  # microseconds, or else why there are none
AGREES = "agrees; the reference device is not timed"


class Rules(NamedTuple):
    rtol: float | None
    atol: float | None
    ignore: tuple[str, ...]
    isolate: bool


def is_timed(on: Device) -> bool:
    return not on._driver.is_synchronous


class Search:
    """`calls` has each candidate's call by its name. The memory that they change is as it was afterwards."""

    def __init__(self, name: str, calls: Mapping[str, Callable[[], Any]], on: Device, rules: Rules) -> None:
        self._name, self._calls, self._device, self._rules = name, calls, on, rules
        self._snapshot, self._progress = Snapshot(), Progress(name)
        self._agreement = Agreement(name, rules.rtol, rules.atol)
        self._trials = Trials(on) if is_timed(on) and rules.isolate else None
        self._are_trials_whole = self._trials is not None  # whether their times cover all of each candidate's work
        self._errors: dict[str, Exception] = {}
        self._held: collections.deque[tuple[Any, int]] = collections.deque()

    def run(self, leaves: Mapping[str, Any]) -> tuple[str, dict[str, Outcome]]:
        """The best candidate, and the outcome of each."""
        state = "failed"
        with self._device:
            for label, value in leaves.items():
                if identity.find_array(value, label):
                    self._snapshot.add(
                        value, label, label.partition("[")[0] not in self._rules.ignore, is_written=False
                    )
            try:
                self._compile()
                times = self._try_each()
                self._agreement.require()
                times = self._time_again(times) if is_timed(self._device) else times
                best = min(times, key=times.__getitem__)
                skipped = f", {len(self._errors)} skipped" if self._errors else ""
                state = f"chose {best}, of {counted(len(self._calls), 'candidate')}{skipped}"
            finally:
                self._progress.end(state)
                if self._trials:
                    self._trials.close()
                with contextlib.suppress(CudaError):  # a lost context has raised its own error
                    self._snapshot.close()
        outcomes = {name: round(time, 3) if is_timed(self._device) else AGREES for name, time in times.items()}
        return best, {name: outcomes.get(name, self._reason(name)) for name in self._calls}

    def _reason(self, candidate: str) -> str:
        error = self._errors.get(candidate)
        is_worded = isinstance(error, Fault | ArgumentError | CudaError)  # so that its first line says enough
        text = str(error).partition("\n")[0] if is_worded else f"{type(error).__name__}: {error}"
        return textwrap.shorten(f"skipped: {text}", _REASON_LENGTH)

    def _compile(self) -> None:
        """Tracing a candidate compiles its kernels. The threads only save time, so their errors can wait."""
        waiting, torch = collections.deque(self._calls.values()), sys.modules.get("torch")
        has_stream = torch and not self._device._driver.is_synchronous and torch.cuda.is_initialized()
        stream = torch.cuda.current_stream(self._device.index) if torch and has_stream else None

        def work() -> None:
            if torch and stream is not None:
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
            with contextlib.suppress(IndexError):
                while True:
                    call = waiting.popleft()
                    with contextlib.suppress(Exception):
                        Survey(self._device, self._snapshot, wants_contents=False).run(call)

        count = min(len(waiting), os.cpu_count() or 1, _MAX_THREADS)
        threads = [threading.Thread(target=work, name="ricci.tune compiler", daemon=True) for _ in range(count)]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    self._progress.show(f"compiling {len(self._calls) - len(waiting)} of {len(self._calls)}")
                    thread.join(0.2)
        finally:
            waiting.clear()
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()  # or it might change an array after that has been restored
        self._snapshot.restore()

    def _try_each(self) -> dict[str, float]:
        times: dict[str, float] = {}
        for count, (name, call) in enumerate(self._calls.items(), 1):
            self._progress.show(f"trying {count} of {len(self._calls)}")
            try:
                time, result = self._try(call)
                if not times and self._snapshot.disturb(result):
                    time, result = self._try(call)
            except Exception as error:
                self._skip(name, error)
                self._snapshot.restore()
            else:
                times[name] = time
                self._agreement.add(name, result)
        if not times:
            raise self._no_candidate()
        return times

    def _try(self, call: Callable[[], Any]) -> tuple[float, Result]:
        time = self._trial(call)
        returned = Escort(self._device, self._snapshot, self._screen).call(call) if time is None else call()
        self._device.synchronize()
        return time or 0, {**self._values(returned), **self._snapshot.restore()}

    def _trial(self, call: Callable[[], Any]) -> float | None:
        """Its time in the other process, or 0 if there is none. None if no trace can hold the whole call."""
        survey = Survey(self._device, self._snapshot, wants_contents=self._trials is not None)
        try:
            if (trace := survey.run(call)).refusal:
                self._are_trials_whole = False
                return None
            has_only_launches = {step.kind for step in trace.steps} == {Kind.LAUNCH} and not survey.has_other_work
            self._are_trials_whole &= has_only_launches
            now = {span: each.memory.numpy() for span, each in self._snapshot.saved.items() if survey.has_written}
            return self._screen(trace, survey.contents | now)
        finally:
            self._snapshot.restore()

    def _screen(self, trace: Trace, contents: Contents) -> float:
        if self._trials is None or not trace.steps:
            return 0
        try:
            if contents is None:
                raise Unavailable("it passes a list of arrays")
            lasting = {span: each.contents for span, each in self._snapshot.saved.items()}
            return self._trials.time(trace, lasting, contents)
        except Unavailable as reason:
            self._trials.close()
            self._trials, self._are_trials_whole = None, False
            message = f"{self._name} is tuned in this process, which a faulty candidate would ruin, since {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=callers_level())
            return 0

    def _values(self, returned: Any) -> dict[str, tuple[Any, None]]:
        values: dict[str, tuple[Any, None]] = {}
        for label, value in identity.leaves_of(["the result"], [returned], {}).items():
            if found := identity.find_array(value, label):
                values[label] = host.fetch(found, host.dtype_of(found, label)).copy(), None
            elif isinstance(value, int | float | np.number):
                values[label] = np.asarray(value), None
        self._held.append((returned, sum(each.nbytes for each, _ in values.values())))
        while len(self._held) > 1 and sum(nbytes for _, nbytes in self._held) > _HELD_BYTES:
            self._held.popleft()
        return values

    def _skip(self, name: str, error: Exception) -> None:
        self._errors[name] = error.with_traceback(None)
        if isinstance(error, Fault) or (isinstance(error, CudaError) and not isinstance(error, PtxError)):
            message = f"The candidate ({name}) of {self._name} faults, and is skipped: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=callers_level())

    def _no_candidate(self) -> Exception:
        first = next(iter(self._errors.values()))
        if not isinstance(first, Fault) and len({str(each) for each in self._errors.values()}) == 1:
            return first  # the call itself is wrong
        lines = "".join(
            f"\n  ({name}): {self._reason(name).removeprefix('skipped: ')}" for name in list(self._errors)[:12]
        )
        hint = "\nIf the kernels follow addresses that are stored in memory, pass isolate=False."
        has_faults = all(isinstance(each, Fault) for each in self._errors.values())
        return ArgumentError(f"No candidate of {self._name} can run:{lines}{hint if has_faults else ''}")

    def _time_again(self, times: dict[str, float]) -> dict[str, float]:
        if self._are_trials_whole:
            ranked = sorted(times, key=times.__getitem__)[:_FINALISTS]
            close = [name for name in ranked if times[name] <= _FINALISTS_MARGIN * times[ranked[0]]]
            for name in close if len(close) > 1 else ():
                self._progress.show(f"timing {name} again")
                times[name] = min(times[name], self._trial(self._calls[name]) or times[name])
            return times
        for count, name in enumerate(times, 1):
            self._progress.show(f"timing {count} of {len(times)}")
            times[name] = measure(self._calls[name], None, 0, True, self._snapshot.restore).median_us
        return times
