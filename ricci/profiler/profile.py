"""`ricci.profile`: when it records, and what can be asked of it."""

from __future__ import annotations

import atexit
import contextlib
import os
from typing import NoReturn

from ricci._base import files
from ricci._base.locks import Lock
from ricci._base.wording import counted, describe, suggestion
from ricci._core.device.device import device
from ricci.errors import ArgumentError, NameNotFound, RicciError
from ricci.profiler import _activity, summary, trace
from ricci.profiler.counters import Counters, add_up
from ricci.profiler.cupti import Tracing
from ricci.profiler.summary import KernelTimes
from ricci.reference.run import observer
from ricci.reference.run.counting import Tally

_DISPLACED = (
    "CUPTI stopped reporting to this profile, so its counts would be too low. Most likely another profiler, such as "
    "torch.profiler, ran while it did. Run them one after the other, or in separate processes."
)
_FORKED = "This profile was running when the process forked. Read it in the parent."

_lock = Lock()
_running: Profile | None = None


class Profile(_activity.Scope):
    """Kernel times, from `ricci.profile()`. Reading one that is running waits for the GPUs."""

    def __init__(self, serialize: bool = False, counters: bool = False) -> None:
        if not isinstance(serialize, bool):
            raise ArgumentError(
                f"profile's serialize is True or False; got {describe(serialize)}. Write `with ricci.profile() as p:`."
            )
        if not isinstance(counters, bool):
            raise ArgumentError(f"profile's counters is True or False; got {describe(counters)}.")
        self._serialize = serialize
        self._tallies: dict[int, Tally] | None = {} if counters else None
        self._accumulators: dict[bool, _activity.Accumulator] = {}  # by whether they hold CPU times
        self._tracing: Tracing | None = None
        self._dropped = 0
        self._failure = ""
        self._is_switching = False

    def start(self) -> Profile:
        """Starts recording, or resumes it.

        Returns
        -------
        Profile
            This profile.

        Raises
        ------
        RicciError
            Another profiler is running, or CUPTI is not installed.
        """
        global _running
        with _lock:
            if _running is not None:
                raise RicciError(
                    "A profile is already running, and a process can have only one. Call its stop() first, "
                    "or run the script without `ricci profile`."
                )
            accumulators = self._accumulators or {on_cpu: _activity.Accumulator() for on_cpu in (False, True)}
            tracing = Tracing(accumulators[False], self._serialize) if device()._driver.runs_machine_code else None
            try:
                self._is_switching, self._tracing, _running = True, tracing, self
                if tracing is not None:
                    tracing.open()
                self._accumulators, observer.notify = accumulators, accumulators[True].add
                observer.tallies = self._tallies
            except BaseException:
                self._finish()
                raise
            finally:
                self._is_switching = False
        return self

    def stop(self) -> None:
        """Waits for the GPUs in use, takes their last records and releases CUPTI. It may be called again.

        Raises
        ------
        RicciError
            Another profiler took some of the records.
        """
        with _lock:
            if _running is not self or self._is_switching:  # a signal handler may have interrupted start or stop
                return
            tracing = self._tracing
            try:
                self._is_switching = True
                self._finish()
            except BaseException:
                self._finish()  # Ctrl-C or a kernel's fault must not leave CUPTI held.
                raise
            finally:
                self._is_switching = False
        if tracing is not None and tracing.was_displaced:
            raise RicciError(_DISPLACED)

    def _finish(self) -> None:
        global _running
        observer.notify = observer.tallies = None
        if tracing := self._tracing:
            tracing.close()
            if tracing.was_displaced:
                self._failure = _DISPLACED
            self._dropped, self._tracing = self._dropped + tracing.dropped, None
        _running = None

    def _enter(self) -> None:
        with _lock:
            if _running is not self:
                self.start()

    def _leave(self, error: object) -> None:
        try:
            with _lock:
                if not self._open_blocks:
                    self.stop()
        except RicciError:
            if error is None:  # or else the block's own error is the cause
                raise

    @property
    def kernels(self) -> list[KernelTimes]:
        """One entry for each kernel, the largest total first."""
        self._update()
        found: list[KernelTimes] = []
        for on_cpu, accumulator in self._accumulators.items():
            found += summary.summarize(accumulator, on_cpu).values()
        return sorted(found, key=lambda each: -each.total_us)

    @property
    def dropped(self) -> int:
        """Launches that are missing from the results, because CUPTI had no room or no times for them."""
        with _lock:
            self._update()
            tracing = self._tracing
            running = tracing.dropped if tracing else 0
            return self._dropped + running + sum(accumulator.lost for accumulator in self._accumulators.values())

    def count(self, substring: str = "") -> int:
        """Counts launches.

        Parameters
        ----------
        substring : str
            Selects the kernels whose mangled or demangled name contains it. By default, all.

        Returns
        -------
        int
        """
        return sum(each.count for each in self._matching(substring))

    def mean_us(self, substring: str = "") -> float:
        """The mean time of a launch, in microseconds.

        Parameters
        ----------
        substring : str
            Selects the kernels whose mangled or demangled name contains it. By default, all.

        Returns
        -------
        float

        Raises
        ------
        ArgumentError
            No such kernel ran, or some ran on a GPU and some on the reference device.
        """
        found = self._matching(substring)
        if not found:
            names = [each.name for each in self.kernels]
            hint = suggestion(substring, names) or (" See table() for those that did." if names else " None ran.")
            raise NameNotFound(f"No kernel with {substring!r} in its name ran in this profile.{hint}")
        if len({each.on_cpu for each in found}) > 1:
            raise ArgumentError(
                f"{substring!r} matches both GPU times and the reference device's CPU times. Read `kernels` instead."
            )
        return sum(each.total_us for each in found) / sum(each.count for each in found)

    def counters(self, substring: str = "") -> Counters:
        """What the reference device counted, in all and for each source line. Printing it gives a report.

        Parameters
        ----------
        substring : str
            Selects the kernels whose mangled or demangled name contains it. By default, all.

        Returns
        -------
        Counters

        Raises
        ------
        ArgumentError
            The profile was made without `counters=True`, or no such kernel ran on the reference device.
        """
        if self._tallies is None:
            raise ArgumentError("This profile only takes times. Use ricci.profile(counters=True).")
        self._matching(substring)  # for its refusals
        found = [each for each in list(self._tallies.values()) if substring in each.symbol or substring in each.name]
        if not found:
            raise NameNotFound(
                f"No kernel with {substring!r} in its name ran on the reference device in this profile, and only that "
                'counts. Launch it inside `with ricci.device("cpu"):`.'
            )
        return add_up(found)

    def table(self) -> str:
        """The results as text, with a row for each kernel and the largest total first, and then any counters."""
        reports = (repr(add_up([each])) for each in list((self._tallies or {}).values()))
        return "\n\n".join((summary.table(self.kernels, self.dropped), *reports))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the latest 200,000 launches as a trace for Perfetto.

        Parameters
        ----------
        path : str or path

        Raises
        ------
        RicciError
            The file cannot be written. An old one is left as it was.
        """
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"save takes a path, such as 'trace.json'; got {describe(path)}.")
        dropped = self.dropped
        try:
            with files.replacing(path) as file:
                trace.write(file, self._accumulators, dropped)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise RicciError(f"The trace cannot be written to {path}: {reason}. Choose another path.") from None

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("A profile belongs to its process and cannot be copied or pickled. Send its `kernels`.")

    def __repr__(self) -> str:
        if _running is self or self._failure or not self._accumulators:
            state = "running" if _running is self else "incomplete" if self._failure else "not started"
        else:
            state = f"{counted(self.count(), 'launch', 'launches')} of {counted(len(self.kernels), 'kernel')}"
        return f"<ricci.Profile: {state}>"

    def _matching(self, substring: str) -> list[KernelTimes]:
        if not isinstance(substring, str):
            raise ArgumentError(
                f"Kernels are chosen by part of a name, such as kernel.name; got {describe(substring)}."
            )
        return [each for each in self.kernels if summary.matches(each, substring)]

    def _update(self) -> None:
        if self._failure:
            raise RicciError(self._failure)
        if not self._accumulators:
            raise RicciError("This profile was never started. Use it in a `with` block, or call start().")
        with _lock:
            if tracing := self._tracing:
                tracing.collect()


def profile(serialize: bool = False, *, counters: bool = False) -> Profile:
    """Times every kernel in the process, inside a `with` block or between `start()` and `stop()`.

    Parameters
    ----------
    serialize : bool
        Runs one kernel at a time. Some drivers report cooperative launches only then.
    counters : bool
        On the reference device, also counts sectors, bank conflicts and instructions; see `Profile.counters`.

    Returns
    -------
    Profile
        It has not started yet.
    """
    return Profile(serialize, counters)


@atexit.register
def _stop_at_exit() -> None:
    if _running is not None:
        with contextlib.suppress(RicciError):
            _running.stop()


def _abandon_in_child() -> None:
    global _running
    if _running is not None:
        _running._tracing, _running._failure = None, _FORKED
    _running = observer.notify = observer.tallies = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_in_child)
