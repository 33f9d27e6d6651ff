"""Interrupts a call at each place where Python would run a signal handler."""

import contextlib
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
    """Runs `handler` from a real signal, once, as soon as `is_time()` holds."""
    calls = []

    def on_signal(*_):
        if not calls and is_time():
            calls.append(handler)
            handler()

    before = signal.signal(signal.SIGPROF, on_signal)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    assert calls
