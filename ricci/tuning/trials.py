"""Runs candidates in another process first. A kernel that faults ends its process's use of the GPU for good."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ricci._core.device.device import Device
from ricci.tracing import _reading
from ricci.tracing.steps import Step
from ricci.tracing.trace import Trace
from ricci.tuning.survey import module_variables

PATIENCE_SECONDS = 120  # for one candidate, which is then taken to hang
Span = tuple[int, int]


class Job(NamedTuple):
    steps: list[Step]  # each launch's function is its library's number, its entry, and whether its grid counts clusters
    codes: list[tuple[bytes, str]]  # each library's, with one of its entries
    variables: list[tuple[int, str, Any]]
    lasting: dict[Span, Any]  # the caller's arrays, of which the process is told once
    passing: dict[Span, Any]  # the candidate's own, with None for those that hold nothing yet
    is_timed: bool


class Unavailable(Exception):
    """The process cannot start, or cannot run this trace. Its argument says why."""


class Fault(Exception):
    """Its argument says what the candidate did."""


class Trials:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._process: subprocess.Popen[bytes] | None = None
        self._sent: set[Span] = set()

    def time(self, trace: Trace, lasting: Mapping[Span, Any], passing: Mapping[Span, Any]) -> float:
        """Microseconds for one run, with a cold cache. A trace that is only part of its function gives 0."""
        libraries: dict[Any, tuple[bytes, str]] = {}
        steps = []
        for step in trace.steps:
            if step.function is not None:
                library, code, entry, *_ = _reading.code_of(step.function)
                if library is None:
                    raise Unavailable(f"{step.name} is borrowed from another library")
                libraries[library] = code, entry
                step = step._replace(
                    function=(list(libraries).index(library), entry, step.function.grid_counts_clusters)
                )
            steps.append(step)
        variables = [(list(libraries).index(home), name, each.numpy()) for home, name, each in module_variables(trace)]
        self._start()
        new = {span: contents for span, contents in lasting.items() if span not in self._sent}
        self._sent.update(new)
        passing = dict.fromkeys(use[:2] for use in trace.scratch) | dict(passing)
        answer = self._ask(Job(steps, list(libraries.values()), variables, new, passing, not trace.refusal))
        if isinstance(answer, Exception):
            self.close()
            raise answer
        return float(answer)

    def _start(self) -> None:
        if self._process is not None:
            return
        self._sent = set()
        package = str(Path(__file__).parents[2])
        path = os.pathsep.join([package, *map(os.path.abspath, sys.path)])
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "ricci.tuning.trial_process"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=package,  # which `-m` puts first on the path
                env=os.environ | {"PYTHONPATH": path},
                start_new_session=True,  # which keeps the terminal's Ctrl-C from it
            )
        except OSError as error:
            raise Unavailable(f"no Python can be started ({error})") from None
        if (problem := self._ask(self._device)) is not None:
            self.close()
            raise Unavailable(f"a second process cannot use {self._device}: {problem}")

    def _ask(self, message: object) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        deadline = time.monotonic() + PATIENCE_SECONDS
        timer = threading.Timer(PATIENCE_SECONDS, process.kill)
        try:
            timer.start()
            pickle.dump(message, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            is_late = time.monotonic() >= deadline
            return Fault(
                f"it did not end within {PATIENCE_SECONDS} s" if is_late else "it ended the process that ran it"
            )
        finally:
            timer.cancel()

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(OSError), process:  # leaving the block closes the pipes, and waits
                process.kill()
