"""Runs a user's script as `python SCRIPT ARGUMENTS` would."""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Sequence
from pathlib import Path

from ricci._base import console
from ricci.errors import SourceNotFound


def prepare(script: str, arguments: Sequence[str]) -> str:
    """Sets `sys.argv` and `sys.path`, and returns the script's absolute path."""
    if not os.path.isfile(script):
        raise SourceNotFound(f"There is no file {script}. Give the script's path, without `python` before it.")
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    return os.path.abspath(script)


def execute(script: str) -> int:
    """Runs the script at this absolute path as `__main__`, and returns its exit code."""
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
