"""Runs NVRTC and nvJitLink in a process of its own, which is kept for the next compilation.

Inside this process, NVRTC could not be stopped by Ctrl-C, a crash in it would end the program, and a child that was
forked meanwhile would find its locks taken.
"""

from __future__ import annotations

import atexit
import contextlib
import marshal
import os
import queue
import subprocess
import sys
import threading
from typing import IO, Any

from ricci._base.locks import Lock
from ricci.runtime.compiler import nvrtc_worker

# `fork` takes this lock. Otherwise its child could inherit a half-done import, or keep a new worker's pipes open.
no_fork = Lock()
_idle: list[_Worker] = []
_BROKEN_PIPE = OSError if sys.platform == "win32" else BrokenPipeError
_OWN_GROUP = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)  # what Windows has for a session


class Crashed(Exception):
    """Its arguments are the worker's exit status, and what it printed as it started."""


class _Worker(subprocess.Popen[bytes]):
    stdin: IO[bytes]
    stdout: IO[bytes]
    stderr: IO[bytes]

    def __init__(self) -> None:
        pipe = subprocess.PIPE
        # A session of its own keeps the terminal's Ctrl-C from killing it, since the program may catch that.
        command = [sys.executable, "-S", nvrtc_worker.__file__]
        super().__init__(
            command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True, creationflags=_OWN_GROUP
        )

    def ask(self, message: bytes) -> nvrtc_worker.Reply:
        try:
            self.stdin.write(message)
            self.stdin.flush()
            # Not `marshal.load`, which on Python 3.10 reports Ctrl-C as the end of the file.
            size = int.from_bytes(self.stdout.read(nvrtc_worker.SIZE_BYTES), "little")
            reply: nvrtc_worker.Reply = marshal.loads(self.stdout.read(size))
        except (EOFError, _BROKEN_PIPE):
            printed = self.stderr.read()
            raise Crashed(self.wait(), printed.decode("utf-8", "replace").strip()) from None
        return reply

    def stop(self) -> None:
        self.kill()
        self.wait()
        self.close_pipes()

    def close_pipes(self) -> None:
        for pipe in self.stdin, self.stdout, self.stderr:
            with contextlib.suppress(OSError):
                pipe.close()


def run(*request: Any) -> nvrtc_worker.Reply:
    """The result of `nvrtc_worker.run`. Threads and signal handlers each get a worker of their own."""
    worker = _idle_worker() or _new_worker()
    if worker is None:
        return _on_a_thread(request)
    try:
        reply = worker.ask(marshal.dumps((_working_directory(), request)))
    except BaseException:
        worker.stop()
        raise
    if _idle or sys.is_finalizing():
        worker.stop()
    else:
        _idle.append(worker)
    return reply


def _on_a_thread(request: tuple[Any, ...]) -> nvrtc_worker.Reply:
    """Ctrl-C ends the wait. The compilation goes on, and Python waits for it at exit, which would else crash NVRTC."""
    outcomes: queue.SimpleQueue[nvrtc_worker.Reply | Exception] = queue.SimpleQueue()

    def work() -> None:
        try:
            outcomes.put(nvrtc_worker.run(*request))
        except Exception as error:
            outcomes.put(error)

    try:
        work() if sys.is_finalizing() else threading.Thread(target=work, name="ricci-nvrtc", daemon=False).start()
    except RuntimeError:  # no thread can start, as in an atexit function
        work()
    if isinstance(outcome := outcomes.get(), Exception):
        raise outcome
    return outcome


def _working_directory() -> str:
    """Where NVRTC looks for the headers of code that is given as text."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return os.sep


def _idle_worker() -> _Worker | None:
    with contextlib.suppress(IndexError):
        while (worker := _idle.pop()).poll() is not None:
            worker.close_pipes()
        return worker
    return None


def _new_worker() -> _Worker | None:
    """None where there is no Python to start, as in a frozen application or a server that embeds it."""
    if os.path.basename(sys.executable or "").lower().startswith("python"):
        with no_fork, contextlib.suppress(OSError):
            return _Worker()
    return None


@atexit.register
def _stop_idle_workers() -> None:
    while worker := _idle_worker():
        worker.stop()


def _disown_workers() -> None:
    no_fork.release()
    while _idle:
        worker = _idle.pop()
        worker.returncode = 0  # it is the parent's to wait for
        worker.close_pipes()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_disown_workers)
