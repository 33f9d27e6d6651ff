"""Launches one compiled variant of a jit function, given the function's arguments in order."""

import sys

cimport cython
from cpython.number cimport PyNumber_Index

from ricci._core.launch.integers cimport int_value, is_int


cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object sequence)
    object PyObject_Vectorcall(object function, PyObject** args, size_t count, PyObject* names)


cdef long long[3] GRID_LIMITS = [2**31 - 1, 65535, 65535]
cdef dict untraced_functions = {}
cdef object NULL_POINTER = 0  # a launcher takes this much sooner than None


cdef object untraced(object function):
    """After a graph break, torch.compile would try to trace each Python function that a launch calls."""
    if "torch._dynamo" not in sys.modules:
        return function
    if function not in untraced_functions:
        untraced_functions[function] = sys.modules["torch"].compiler.disable(function)
    return untraced_functions[function]


cdef class VariantBase:
    """`kernel` takes the values of `leaves` and then `hidden` scratch pointers. `options` are those of `configure`.

    If `needs_python`, or if a call has odd values, the subclass's `_launch_slowly(values, blocks, replays)` takes over.
    """

    def __init__(self, kernel, leaves, Py_ssize_t hidden, dict options, bint needs_python):
        self.kernel, self.leaves, self.options, self.needs_python = kernel, tuple(leaves), options, needs_python
        self.count = len(kernel.params)
        cluster = options["cluster"] or (1, 1, 1)
        self.cluster = cluster
        self.direct = kernel.configure(cluster, **options)
        self.replaying = kernel.configure(cluster, **options, replay=True)
        self.is_flat = self.count <= MAX_ARGUMENTS and all([len(path) == 1 and not how for path, how in leaves])
        if self.is_flat:
            for index, position in enumerate([path[0] for path, _ in leaves] + [-1] * hidden):
                self.positions[index] = position

    def run(self, grid, bint replays, *arguments):
        """For callers that have not looked at the arguments."""
        if self.leaves and len(arguments) <= self.leaves[-1][0][0]:
            raise TypeError(f"{self.kernel.name} got {len(arguments)} arguments. Pass all, the constexpr ones too.")
        self.launch(PySequence_Fast_ITEMS(arguments), grid, replays, True)

    def _submit(self, list values not None, tuple blocks not None, bint replays):
        cdef long long[3] extents = blocks
        if len(values) != self.count:
            raise ValueError("there must be one value for each parameter")
        self.submit(PySequence_Fast_ITEMS(values), extents, replays)

    @cython.boundscheck(False)
    cdef int launch(self, PyObject** arguments, object grid, bint replays, bint has_odd_values) except -1:
        cdef long long[3] blocks
        cdef PyObject* flat[MAX_ARGUMENTS]
        cdef Py_ssize_t index, position
        if not read_grid(grid, self.cluster, blocks):
            return 0
        if self.is_flat and not (has_odd_values or self.needs_python):
            for index in range(self.count):
                position = self.positions[index]
                flat[index] = arguments[position] if position >= 0 else <PyObject*>NULL_POINTER
            return self.submit(flat, blocks, replays)
        cdef list values = []
        cdef tuple leaf, path
        for leaf in self.leaves:
            path, expander = leaf
            value = <object>arguments[<Py_ssize_t>path[0]]
            for index in range(1, len(path)):
                value = value[path[index]]
            if expander is None:
                values.append(value)
            else:
                values += expander(value)
        while len(values) < self.count:
            values.append(None if self.needs_python else NULL_POINTER)
        if has_odd_values or self.needs_python:
            untraced(type(self)._launch_slowly)(self, values, (blocks[0], blocks[1], blocks[2]), replays)
            return 0
        return self.submit(PySequence_Fast_ITEMS(values), blocks, replays)

    cdef int submit(self, PyObject** values, long long* blocks, bint replays) except -1:
        cdef int axis
        cdef Launcher launcher = self.replaying if replays else self.direct
        if self.is_busy or blocks[0] > GRID_LIMITS[0] or blocks[1] > GRID_LIMITS[1] or blocks[2] > GRID_LIMITS[2]:
            launcher = self.kernel.configure((blocks[0], blocks[1], blocks[2]), **self.options, replay=replays)
            PyObject_Vectorcall(launcher, values, self.count, NULL)
            return 0
        for axis in range(3):
            if launcher.shape.grid[axis] != blocks[axis]:
                launcher.shape.grid[axis] = blocks[axis]
                if launcher.shape.cooperative:  # only then can the device refuse a grid that is within the limits
                    launcher.checked_for = 0
        self.is_busy = True
        try:
            PyObject_Vectorcall(launcher, values, self.count, NULL)
        finally:
            self.is_busy = False
        return 0


cdef inline bint read_grid(object grid, unsigned* cluster, long long* blocks) except -1:
    """Reads a grid of programs as Triton does. Returns whether there is anything to launch."""
    cdef int axis, overflow = 0
    cdef long long programs
    cdef Py_ssize_t rank = len(grid)
    cdef bint has_programs = True
    for axis in range(3):
        programs = 1
        if axis == 0 or axis < rank:
            extent = grid[axis]
            if not is_int(<PyObject*>extent):
                extent = PyNumber_Index(extent)
            programs = int_value(<PyObject*>extent, &overflow)
            if overflow or programs >= 1LL << 40:  # `configure` refuses it, if it is positive
                programs = 1LL << 40 if overflow >= 0 else 0
        has_programs &= programs > 0
        blocks[axis] = max(programs, 0) * cluster[axis]
    return has_programs
