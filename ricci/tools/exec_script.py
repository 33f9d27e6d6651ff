"""Runs a Python script for `ricci exec`."""

from __future__ import annotations

import os
import sys

from ricci.errors import SourceNotFound
from ricci.tools import profile_script, triton_session


def run(path: str, arguments: list[str], sanitize: bool) -> int:
    """Returns the script's exit code. The patches stay, for the script's threads and exit handlers."""
    if not os.path.isfile(path):
        raise SourceNotFound(f"There is no file {path}. Give the script's path, without `python` before it.")
    sys.argv = [path, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    triton_session.start(sanitize)
    return profile_script._execute(os.path.abspath(path))
