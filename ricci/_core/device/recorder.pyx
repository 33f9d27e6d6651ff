"""The hook through which a thread's or a task's work is recorded instead of run, as by `ricci.capture()`.

A recorder is called with:

- `add(recording, stream)`, for a launch, a batch or a graph whose arguments have been checked;
- `copy(target, source)` and `fill(target, element)`, with `Found` arrays;
- `mark(event, stream)` and `wait(stream, event_or_stream)`, for the order that the user asks for;
- `keep(resource)`, for what the recorded kernels need alive;
- `join()`, if it has branches, when the host waits.
"""

from ricci._core.device.context_stack cimport ContextStack, new_context_stack
from ricci._core.device.flags cimport launch_flags

from ricci.errors import ArgumentError

cdef ContextStack recorders = new_context_stack("ricci.recorder", &launch_flags().recorders)


class TracerBase:
    """A recorder whose work is repeated on other memory. It is also called with:

    - `unwrap(args)` before a launch, which gives the plain arguments, and a last argument for `add`;
    - `allocated(allocation)`, for new memory.
    """

    def refuse(self, reason=""):
        """Is called before work that cannot be recorded. If it returns, as here, that work is done now."""


cdef object current_recorder():
    """None if work runs now."""
    entered = recorders.entered() if recorders.count[0] else None
    return entered[-1] if entered and entered[-1] is not False else None


cdef object current_tracer():
    recorder = current_recorder()
    return recorder if isinstance(recorder, TracerBase) else None


cdef int join_recorded() except -1:
    """Recorded work has not run, so a wait for it can only put all later work after it."""
    if hasattr(recorder := current_recorder(), "join"):
        recorder.join()
    return 0


cdef int refuse_if_recording(str what) except -1:
    if (tracer := current_tracer()) is not None:
        tracer.refuse()
        return 0
    if current_recorder() is not None:
        raise ArgumentError(
            f"{what} cannot be part of a graph, and the work inside ricci.capture() has not run. Do it outside the "
            "block. To move data at each replay, use copy_from between a device array and one from ricci.pinned."
        )
    return 0


def push_recorder(recorder):
    """With False, work runs again until that is popped."""
    recorders.push(recorder)


def pop_recorder(recorder):
    recorders.pop(recorder)


def find_recorder():
    return current_recorder()
