"""Runs a Python script under a profile, for `ricci profile`."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from ricci._base import console, files, settings
from ricci._base.lazy import imported
from ricci.errors import ArgumentError, RicciError
from ricci.profiler.profile import Profile
from ricci.tools import scripts


def run(script: str, arguments: Sequence[str], output: Path | None, serialize: bool, counters: bool = False) -> int:
    """Returns the script's exit code, or 1 if it succeeded and the report did not."""
    if script.endswith(".cu"):
        _count_program([script, *arguments], counters and output is None)
    path = scripts.prepare(script, arguments)
    if output is not None:
        output = output.absolute()  # the script may change directory
        _check_output(output, script)
    if counters and not settings.device():  # only the reference device counts
        os.environ[settings.DEVICE] = "cpu"
    if counters:
        imported("ricci.tools.triton_session").start(settings.sanitizes())
    process, profile = os.getpid(), Profile(serialize, counters).start()
    try:
        code = scripts.execute(path)
        # Waits for threads as Python does at exit. Joining each one would hang on an idle pool's workers.
        threading._shutdown()  # type: ignore[attr-defined]
    finally:
        # A child that the script forked also gets here, and must not report.
        reported = os.getpid() != process or _report(profile, output)
    return code or int(not reported)


def _count_program(words: list[str], only_counts: bool) -> None:
    if not only_counts or sys.platform != "linux":
        raise ArgumentError("A CUDA program can be profiled only with --counters, without -o, and on Linux.")
    end = words.index("--") if "--" in words else len(words)
    imported("ricci.tools.cudart.process").run(words[:end], words[end + 1 :], settings.sanitizes(), counters=True)


def _check_output(output: Path, script: str) -> None:
    files.require_writable(output)
    if output.exists() and output.samefile(script):
        raise ArgumentError(f"The trace would overwrite the script {script}. Give -o another path.")


def _report(profile: Profile, output: Path | None) -> bool:
    """Stops, saves and prints, each even if the others fail. The trace comes first, since printing may block."""
    problems: list[RicciError] = []
    lines = []
    with _noting(problems):
        profile.stop()
    if output is not None:
        with _noting(problems):
            profile.save(output)
            lines.append(f"Wrote {output}, which opens at https://ui.perfetto.dev")
    with _noting(problems):
        lines.insert(0, profile.table())
    if lines:
        with _noting(problems):
            _print("\n".join(lines))
    told = (each for each in problems if not (isinstance(each, console.OutputError) and each.is_broken_pipe))
    for problem in dict.fromkeys(map(str, told)):
        console.print_error(f"ricci: {problem}")
    return not problems


def _print(report: str) -> None:
    try:
        console.flush(getattr(sys, "stdout", None))  # The script may have replaced it, and left output in its buffer.
        console.write(sys.__stdout__, f"{report}\n")
    except console.OutputError as error:
        if not error.is_broken_pipe:
            console.print_error(report)  # It may have taken hours to measure.
        if not error.was_closed:
            raise


@contextlib.contextmanager
def _noting(problems: list[RicciError]) -> Iterator[None]:
    try:
        yield
    except RicciError as error:
        problems.append(error)
