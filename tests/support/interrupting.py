"""Interrupts a call at each place where Python would run a signal handler."""

import _thread
import contextlib
import functools
import inspect
import itertools
import signal
import sys


def ctrl_c():
    raise KeyboardInterrupt


@contextlib.contextmanager
def interrupted(folder, place, handler):
    """Calls `handler` at the `place`th call or return in ricci/`folder`. Yields a list that gets its result."""
    seen, results = itertools.count(), []

    def hook(frame, event, argument):
        is_ours = f"ricci/{folder}" in frame.f_code.co_filename
        # Dropping a generator also enters it, where no handler runs.
        is_ours &= event != "call" or not frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_ours and event in ("call", "c_return") and next(seen) == place:
            results.append(None)
            results[0] = handler()

    sys.setprofile(hook)
    try:
        yield results
    finally:
        sys.setprofile(None)


def ctrl_c_at_each_place(folder, action):
    """Yields after each run of `action` that Ctrl-C has stopped, each time one place later."""
    for place in itertools.count():
        try:
            with interrupted(folder, place, ctrl_c) as results:
                action()
        except KeyboardInterrupt:
            yield place
        else:
            assert not results, f"Ctrl-C was swallowed at place {place}"
            assert place > 3
            return


@contextlib.contextmanager
def signalled(is_time, handler):
    """Runs `handler` from a signal, once, at the first check for signals at which `is_time()` holds."""
    calls, is_over = [], False

    class Again:
        # Python drops a handler's result after the check, and this runs in C, so the signal waits for the next check.
        __del__ = staticmethod(functools.partial(_thread.interrupt_main, signal.SIGUSR1))

    def on_signal(*_):
        if is_over:
            return None
        if not is_time():
            return Again()
        calls.append(handler)
        handler()

    before = signal.signal(signal.SIGUSR1, on_signal)
    try:
        Again()
        yield
    finally:
        is_over = True
        signal.signal(signal.SIGUSR1, before)
    assert calls
