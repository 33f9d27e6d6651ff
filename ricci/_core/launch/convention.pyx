"""How another compiler's kernel is launched: its arguments are not its parameters, and it fixes its own shape."""

cimport cython
from libc.limits cimport INT_MAX

from ricci._core.device.device cimport Device
from ricci._core.device.stream cimport device_for
from ricci._core.launch.tensor_map cimport TensorMap
from ricci._core.memory.allocation cimport PINNED, Allocation
from ricci._core.memory.array cimport ArrayBase
from ricci._core.memory.views cimport FORM_OTHER, OWN, Reader, Strided, View, find_reader, read_array

from ricci import dtypes
from ricci._core.launch import refusals
from ricci._core.memory.allocation import allocate
from ricci.errors import ArgumentError

cdef object NO_CONSTANT = object()


@cython.final
cdef class Convention:
    """Turns a kernel's arguments into the values of its `width` parameters, which are then packed as usual.

    An argument's expander returns its values; with None it is its own value. An expander with a `constant` is
    skipped for that very object. `scratch` has the bytes per block and the alignment of each trailing hidden pointer.
    """

    def __cinit__(
        self, name, params, expanders, width, *, scratch=(), shared=0, cluster=None, cooperative=False, pdl=False
    ):
        self.name, self.params, self.expanders, self.width = name, tuple(params), tuple(expanders), width
        self.constants = tuple([getattr(each, "constant", NO_CONSTANT) for each in expanders])
        self.scratch = tuple(scratch)
        self.needs_scratch = any([size for size, _ in scratch])
        self.preset.shared, self.preset.cooperative, self.preset.pdl = shared, cooperative, pdl
        for axis, extent in enumerate(cluster or ()):
            self.preset.cluster[axis] = extent

    cdef int fit(self, Shape* shape) except -1:
        """Completes a shape whose grid counts programs, each of which is one cluster."""
        cdef int axis
        cdef long long most
        shape.shared, shape.cooperative, shape.pdl = self.preset.shared, self.preset.cooperative, self.preset.pdl
        for axis in range(3 if self.preset.cluster[0] else 0):
            most = (65535 if axis else INT_MAX) // self.preset.cluster[axis]
            if shape.grid[axis] > most:
                raise ArgumentError(
                    f"{self.name}: grid {'xyz'[axis]} is {shape.grid[axis]:,}, but each program is "
                    f"{self.preset.cluster[axis]} blocks, so the limit is {most:,}. Use a smaller grid."
                )
            shape.cluster[axis] = self.preset.cluster[axis]
            shape.grid[axis] *= self.preset.cluster[axis]
        return 0

    @cython.boundscheck(False)
    @cython.wraparound(False)
    cdef list expand(self, PyObject** args, Py_ssize_t count, Shape* shape, object stream):
        cdef Py_ssize_t index, filled = 0
        if count != len(self.expanders):
            raise refusals.wrong_count(self.name, self.params, count)
        cdef list values = [None] * self.width
        for index in range(count):
            if self.expanders[index] is None:
                values[filled] = <object>args[index]
                filled += 1
            elif args[index] != <PyObject*>self.constants[index]:
                for value in self.expanders[index](<object>args[index]):
                    values[filled] = value
                    filled += 1
        if self.needs_scratch:
            device = device_of(values, stream, self.name)
            blocks = <object>shape.grid[0] * shape.grid[1] * shape.grid[2]
            for size, alignment in self.scratch:
                if size and blocks:
                    values[filled] = new_scratch(self, device, size * blocks, alignment)
                filled += 1
        return values


cdef Device device_of(list values, object stream, str name):
    """The device that a launch of these values runs on, unless it is refused."""
    cdef Reader reader
    cdef View view
    for value in values:
        if type(value) is TensorMap:
            return (<TensorMap>value).device
        array = (<Strided>value).array if type(value) is Strided else value
        find_reader(array, &reader)
        if reader.form < FORM_OTHER:
            keeper = read_array(array, &reader, &view, stream, name)
            if view.device != NULL and not (view.origin == OWN and (<Allocation>keeper).memory.source == PINNED):
                return <Device>view.device
    return device_for(stream)


cdef ArrayBase new_scratch(Convention convention, Device device, object nbytes, object alignment):
    """One launch's own memory. As an array, it is ordered on streams and held by batches and graphs."""
    if nbytes > device.total_memory:
        raise ArgumentError(
            f"{convention.name}: this grid needs {nbytes:,} bytes of scratch memory, but {device} has "
            f"{device.total_memory:,}. Use a smaller grid."
        )
    cdef Allocation allocation = allocate(device, nbytes + alignment - 1)
    offset = -<object>allocation.memory.address % alignment
    return ArrayBase(allocation, offset, (nbytes,), dtypes.to_numpy("uint8"))
