"""Runs a Python script under a profile, for `ricci profile`."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import types
from collections.abc import Iterator, Sequence
from pathlib import Path

from ricci._base import console, files
from ricci.errors import ArgumentError, RicciError, SourceNotFound
from ricci.profiler.profile import Profile


def run(script: str, arguments: Sequence[str], output: Path | None, serialize: bool) -> int:
    """Returns the script's exit code, or 1 if it succeeded and the report did not."""
    if not os.path.isfile(script):
        raise SourceNotFound(f"There is no file {script}. Give the script's path, without `python` before it.")
    if output is not None:
        output = output.absolute()  # the script may change directory
        _check_output(output, script)
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    process, profile = os.getpid(), Profile(serialize).start()
    try:
        code = _execute(os.path.abspath(script))
        # Waits for threads as Python does at exit. Joining each one would hang on an idle pool's workers.
        threading._shutdown()  # type: ignore[attr-defined]
    finally:
        # A child that the script forked also gets here, and must not report.
        reported = os.getpid() != process or _report(profile, output)
    return code or int(not reported)


def _check_output(output: Path, script: str) -> None:
    files.require_writable(output)
    if output.exists() and output.samefile(script):
        raise ArgumentError(f"The trace would overwrite the script {script}. Give -o another path.")


def _execute(script: str) -> int:
    # runpy would put the old __main__ back while the script's threads and exit handlers still need theirs.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = script
    try:
        exec(compile(Path(script).read_bytes(), script, "exec", dont_inherit=True), vars(main))
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        console.print_error(request.code)
        return 1
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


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
