"""Runs a CUDA program in this process, which ends with it."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_size_t
from typing import NoReturn

from ricci._base import console, settings
from ricci.profiler.counters import add_up
from ricci.ptx import demangling
from ricci.reference.checks import places
from ricci.reference.run import observer
from ricci.runtime.compiler import nvcc

# Importing these registers their calls.
from ricci.tools.cudart import allocations, build, devices, driver, entries, graphs, outcome, sites, tasks  # noqa: F401

_STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_MFD_CLOEXEC = 1
_own_threads: set[int] = set()  # those from before the program, such as NumPy's


class _Stopped(BaseException):
    """Has the number of the signal."""


def run(words: Sequence[str], arguments: Sequence[str], sanitize: bool, counters: bool = False) -> NoReturn:
    """Builds what nvcc would from `words`, and exits with the status of its `main`, after any `counters`."""
    command = build.read_command(words)
    built = _build(command)
    sites.cuda_headers = os.path.join(os.path.realpath(os.path.join(nvcc.load().root, "include")), "")
    stubs = ctypes.CDLL(_in_memory(built.stubs), ctypes.RTLD_GLOBAL)
    table = (c_size_t * len(built.symbols)).in_dll(stubs, "ricci_functions")
    table[:] = [entries.address_of(each) for each in built.symbols]
    ctypes.CDLL(_in_memory(built.support), ctypes.RTLD_GLOBAL).ricci_watch(*_HANDLERS, ctypes.byref(outcome.has_failed))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a C program does not.
        signal.signal(number, signal.SIG_DFL)
    os.environ[settings.SANITIZE] = str(int(sanitize))
    observer.tallies = {} if counters else None
    places.name_memory = allocations.nearest_region
    console.flush(sys.stdout)
    _own_threads.update(_threads())
    *constructors, main = _load(built.program)
    argv = [os.fsencode(each) for each in (os.path.splitext(command.sources[0])[0], *arguments)]
    pointers = (c_char_p * (len(argv) + 1))(*map(_writable, argv))
    environment = ctypes.c_void_p.in_dll(sites.libc, "environ")
    for constructor in constructors:
        constructor(len(argv), pointers, environment)
    _exit(main(len(argv), pointers, environment))


def _build(command: build.Command) -> build.Built:
    """A signal first stops nvcc and removes its files. Afterwards it has its default effect, as in any C program."""

    def stop(number: int, _: object) -> None:
        raise _Stopped(number)

    handled = [each for each in _STOPPING_SIGNALS if signal.getsignal(each) != signal.SIG_IGN]
    try:
        try:
            for number in handled:
                signal.signal(number, stop)
            return build.build(command)
        finally:
            for number in handled:
                signal.signal(number, signal.SIG_DFL)
    except _Stopped as stopped:
        signal.signal(stopped.args[0], signal.SIG_DFL)
        signal.raise_signal(stopped.args[0])
        raise


def _writable(text: bytes) -> c_char_p:
    strdup = ctypes.CFUNCTYPE(c_size_t, c_char_p)(("strdup", sites.libc))
    return c_char_p(strdup(text))


def _in_memory(library: bytes) -> str:
    """The path of a file that needs no removal, however the process ends."""
    descriptor = sites.libc.memfd_create(b"ricci", _MFD_CLOEXEC)  # conda's Pythons lack `os.memfd_create`
    if descriptor < 0:
        outcome.stop("The system refused a file in memory for the program. Raise the limit on open files.")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(library)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _load(program: bytes) -> list[Callable[..., int]]:
    """The program's constructors, which have not run yet, and then its `main`."""
    sites.program_path = _in_memory(program)
    try:
        library = ctypes.CDLL(sites.program_path)
        table = ctypes.pointer(c_size_t.in_dll(library, "ricci_constructors"))
        addresses = itertools.takewhile(bool, (table[at] for at in itertools.count()))
        return [*map(ctypes.CFUNCTYPE(c_int), addresses), library["main"]]
    except AttributeError:
        outcome.stop("The program has no `main`. To launch its kernels from Python, use ricci.compile.")
    except OSError as error:
        reason = str(error).removeprefix(f"{sites.program_path}: ")
        if (symbol := reason.removeprefix("undefined symbol: ")) != reason:
            reason = f"nothing defines {demangling.readable(symbol)}. Name its source or library too"
        outcome.stop(f"The program does not link: {reason}.")


def _run_what_is_left() -> None:
    """A kernel that nothing waited for may still have a fault to report."""
    if not entries.caller().is_device and not entries.is_forked():
        with entries.lock:
            tasks.finish(tasks.pending())


def _exit(status: int) -> NoReturn:
    _run_what_is_left()
    sites.libc.exit(status)
    raise AssertionError("exit returned")


def _threads() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))


def _end_main_thread() -> None:
    """After its `pthread_exit`, the process ends with the program's last thread. Ricci's own would never end."""
    while any(not entries.callers[each].is_device for each in _threads() - _own_threads - {os.getpid()}):
        time.sleep(0.01)
    _exit(0)


def _finish(status: int, _: int) -> None:
    _run_what_is_left()
    for thread in list(entries.callers.values()):
        if thread.refused_launch:
            outcome.fail(f"the launch at {thread.refused_launch} never ran, and the program did not check for that.")
    if observer.tallies and not entries.is_forked():
        outcome.flush()
        with contextlib.suppress(console.OutputError):
            console.write(sys.__stdout__, "".join(f"\n{add_up([each])!r}\n" for each in observer.tallies.values()))
    if outcome.has_failed.value and status % 256 == 0:
        sites.libc.fflush(None)
        os._exit(1)


def _explain_crash(address: int) -> None:
    what = f"the address {address:#x}"
    if found := allocations.stray(address):
        what = f"device memory, {found.place_of(address)}. Copy it with cudaMemcpy, or use cudaMallocManaged"
    place = tasks.running if entries.caller().is_device else sites.Site()
    outcome.say(f"{place}: the host crashed on an access to {what}.")


_HANDLERS = (
    ctypes.CFUNCTYPE(None, c_size_t)(_explain_crash),
    ctypes.CFUNCTYPE(None, c_int, c_size_t)(_finish),
    ctypes.CFUNCTYPE(None)(_end_main_thread),
)
