"""Runs a Python script for `ricci exec`."""

from __future__ import annotations

from ricci.tools import scripts, triton_session


def run(path: str, arguments: list[str], sanitize: bool) -> int:
    """Returns the script's exit code. The patches stay, for the script's threads and exit handlers."""
    path = scripts.prepare(path, arguments)
    triton_session.start(sanitize)
    return scripts.execute(path)
