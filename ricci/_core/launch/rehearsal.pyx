"""Under `ricci.sanitize`, hands a GPU's launches to the reference device, which checks them on copies."""

from libc.stdint cimport uint64_t

from ricci._core.device.device cimport Device
from ricci._core.device.flags cimport launch_flags
from ricci._core.launch.library cimport Function
from ricci._core.launch.packing cimport Layout, Slot
from ricci._core.launch.sequence cimport Node, Sequence
from ricci._core.launch.shape cimport Shape
from ricci._core.launch.tensor_map cimport TensorMap, map_on
from ricci._driver cimport CUresult

from ricci._core.device.device import device as find_device


def count_sanitizers(int change):
    """Counts a `ricci.sanitize` block in or out. While any is open, a GPU's launches leave the fast path."""
    launch_flags().sanitizers += change


def has_sanitizers():
    return launch_flags().sanitizers != 0


cdef int rehearse(Sequence sequence, list spans, list maps, StreamHandle stream) except -1:
    """`spans` has each launch's arrays, and `maps` the offset in the arena and the `TensorMap` of each map."""
    cdef Device reference = find_device("cpu")
    cdef Function function
    cdef Node* node
    cdef Slot slot
    cdef Py_ssize_t index
    arena = bytearray(sequence.arena[:sequence.used])
    for offset, each in maps:
        encoded = bytes(map_on(<TensorMap>each, reference))
        arena[offset:offset + len(encoded)] = encoded
    launches = []
    for index in range(sequence.count):
        node, arguments = &sequence.nodes[index], []
        function = <Function>node.function
        for slot in (<Layout>node.layout).slots[:(<Layout>node.layout).count]:
            arguments.append(bytes(arena[node.offset + slot.offset:node.offset + slot.offset + slot.size]))
        launches.append((<str>node.name, function, function.library, shape_of(&node.shape), arguments, spans[index]))
    reference.driver.rehearse(sequence.device, launches, Reader(stream))
    return 0


cdef tuple shape_of(Shape* shape):
    cluster = tuple(shape.cluster) if shape.cluster[0] else None
    return tuple(shape.grid), tuple(shape.block), shape.shared, cluster, shape.cooperative


cdef class Reader:
    """Copies from a GPU, once a stream's work so far is over."""

    cdef StreamHandle stream

    def __cinit__(self, StreamHandle stream):
        self.stream = stream

    def wait(self):
        self.stream.synchronize()

    def read(self, size_t host, uint64_t address, size_t nbytes):
        cdef CUresult code
        with self.stream.active():
            with nogil:
                code = self.stream.device.api.cuMemcpyDtoHAsync(<void*>host, address, nbytes, self.stream.handle)
        self.stream.device.check(code, "Copying an array to check a launch")
        self.stream.synchronize()
