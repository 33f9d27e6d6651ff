"""Per-thread stacks of `with` blocks, and the rest of what surrounds a launch."""

import os
from threading import local

cdef Ambient state
state.waits_for_each = os.environ.get("RICCI_SYNC", "0") not in ("", "0")


cdef Ambient* ambient() noexcept:
    return &state


cdef class Blocks:
    """`open` counts the blocks of all threads, so a launch can skip the lookup when it is zero."""

    def __cinit__(self):
        self.local = local()

    cdef list entered(self):
        """This thread's blocks, innermost last."""
        try:
            return self.local.stack
        except AttributeError:
            self.local.stack = []
            return self.local.stack

    cdef int push(self, object item) except -1:
        self.entered().append(item)
        self.open[0] += 1
        return 0

    cdef int pop(self, object item) except -1:
        # Generators can leave their blocks out of order.
        cdef list stack = self.entered()
        for index in reversed(range(len(stack))):
            if stack[index] is item:
                del stack[index]
                self.open[0] -= 1
                break
        return 0


cdef Blocks new_blocks(Py_ssize_t* counter):
    cdef Blocks blocks = Blocks()
    blocks.open = counter
    return blocks
