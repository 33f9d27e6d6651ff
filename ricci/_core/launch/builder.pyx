"""Joins the launches, batches and graphs that a recorder is given into one graph."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from ricci._core.device.flags cimport launch_flags
from ricci._core.launch.graph cimport finish_graph, unfinished_graph
from ricci._core.launch.library cimport Function
from ricci._core.launch.recording cimport Recording, Use, form_of
from ricci._core.memory.allocation cimport BORROWED, Allocation

from ricci._core.launch import unrepeatable
from ricci.errors import ArgumentError

cdef enum:
    MAX_LAUNCHES = 1 << 20


@cython.final
cdef class GraphBuilder:
    """Each recording that is added is one step. `graph` can be used after `finish`."""

    cdef readonly object graph
    cdef Recording recording  # None while empty
    cdef list steps  # of each: its first use, the one after its last, and its functions that have variables
    cdef list resources

    def __cinit__(self):
        self.graph, self.steps, self.resources = unfinished_graph(), [], []

    @property
    def device(self):
        return None if self.recording is None else self.recording.sequence.device

    def add(self, Recording step not None):
        """Returns the positions of its launches, and for each the earlier ones that it follows if not all."""
        PyErr_CheckSignals()
        unrepeatable.refuse(step.sequence.owners)
        cdef Recording whole = Recording(step.sequence.device) if self.recording is None else self.recording
        first, uses = whole.sequence.count, whole.count
        if first + step.sequence.count > MAX_LAUNCHES:
            raise ArgumentError(f"A graph holds at most {MAX_LAUNCHES:,} launches. Capture one step, and replay it.")
        whole.extend(step)
        self.recording = whole
        self.steps.append((uses, whole.count, step.sequence.with_variables))
        return range(first, whole.sequence.count), step.sequence.waits

    def accesses(self, Py_ssize_t step):
        """The start and the end of each array of a step, and whether it is written. Variables lie below 0."""
        cdef Use use
        cdef Function function
        cdef Py_ssize_t first, end
        first, end, functions = self.steps[step]
        found = []
        for use in self.recording.uses[first:end]:
            low, high = form_of(<object>use.array, use.allocation != NULL, <str>use.slot.label)[3]
            found.append((use.address + low, use.address + high, use.written))
            if use.allocation != NULL and (<Allocation>use.allocation).memory.source == BORROWED:  # perhaps a variable
                found.append(self.variables_access((<Allocation>use.allocation).usage, use.written))
        for function in functions:
            found.append(self.variables_access(function.variables, function.writes_variables))
        return found

    cdef tuple variables_access(self, object usage, bint writes):
        """If an instantiation has moved some module's variables meanwhile, all count as one."""
        start = -id(usage) if self.recording.replaced_libraries == launch_flags().replaced_libraries else -1
        return start, start + 1, writes

    def keep(self, resource):
        self.resources.append(resource)

    def finish(self, tuple waits):
        recording, self.recording = self.recording, None
        if recording is not None:
            recording.sequence.waits = waits
            recording.resources += self.resources
        finish_graph(self.graph, recording)
