"""Launches that have been checked and packed, in order."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcmp, memcpy

from ricci._core.launch.library cimport is_replaced
from ricci._core.launch.packing cimport Slot
from ricci._core.launch.shape cimport check_on_device

from ricci._base import remedies

cdef enum:
    LAUNCHES_PER_SIGNAL_CHECK = 256


@cython.final
@cython.no_gc
cdef class Sequence:
    def __cinit__(self, Device device not None):
        self.device = device
        self.owners, self.functions, self.with_variables = [], [], []

    def __dealloc__(self):
        free(self.nodes)
        free(self.arena)

    cdef int append(self, Function function, Layout layout, str name, Shape* shape, void** pointers) except -1:
        cdef Node* node = &self.nodes[self.count - 1] if self.count else NULL
        if node == NULL or node.function != <PyObject*>function or node.layout != <PyObject*>layout:
            self.functions.append(function)
            if function.variables is not None and function not in self.with_variables:
                self.with_variables.append(function)
            self.owners.append(layout)
            self.owners.append(name)
        if self.count == self.capacity or self.used + layout.nbytes >= self.room:
            reserve(self, self.count + 1, self.used + layout.nbytes + 1)
        node = &self.nodes[self.count]
        node.handle, node.shape, node.offset, node.nbytes = function.handle, shape[0], self.used, layout.nbytes
        node.key = function.key
        node.function, node.layout, node.name = <PyObject*>function, <PyObject*>layout, <PyObject*>name
        gather_parameters(layout, pointers, self.arena + self.used)
        self.count, self.used = self.count + 1, self.used + layout.nbytes
        self.most_parameters = max(self.most_parameters, layout.count)
        self.digest ^= function.key + shape.cluster[0] + 32 * shape.cluster[1] + 1024 * shape.cooperative
        self.digest += 2048 * shape.pdl
        self.digest *= 0x9E3779B97F4A7C15ULL
        self.digest ^= self.digest >> 29
        return 0

    cdef int extend(self, Sequence other) except -1:
        return append_all(self, other, {})

    cdef Sequence copy(self):
        cdef Sequence other = Sequence.__new__(Sequence, self.device)
        reserve(other, self.count, self.used + 1)
        memcpy(other.nodes, self.nodes, self.count * sizeof(Node))
        memcpy(other.arena, self.arena, self.used)
        other.count, other.used, other.owners = self.count, self.used, self.owners
        other.functions, other.with_variables = self.functions, self.with_variables
        other.most_parameters, other.digest, other.waits = self.most_parameters, self.digest, self.waits
        return other

    cdef Sequence reloaded(self):
        """The same launches, each with the code that now has its module's variables. Itself if none has moved."""
        cdef Sequence other = Sequence.__new__(Sequence, self.device)
        cdef Function function
        successors = {}
        for function in set(self.functions):
            successor = function.library.successor if is_replaced(function) else None
            if successor is not None:
                successors[function] = successor(self.device, function.entry)
        if not successors:
            return self
        append_all(other, self, successors)
        other.waits = self.waits
        return other

    cdef bint same_kernels(self, Sequence other) noexcept:
        """Whether a graph made for one can be updated into the other."""
        cdef Py_ssize_t index
        cdef Node* ours
        cdef Node* theirs
        if self.count != other.count or self.device is not other.device or self.waits is not other.waits:
            return False
        for index in range(self.count):
            ours, theirs = &self.nodes[index], &other.nodes[index]
            if (
                ours.key != theirs.key or ours.nbytes != theirs.nbytes
                or ours.shape.cooperative != theirs.shape.cooperative or ours.shape.pdl != theirs.shape.pdl
                or memcmp(ours.shape.cluster, theirs.shape.cluster, sizeof(ours.shape.cluster))
            ):
                return False
        return True

    cdef bint same_parameters(self, Sequence other) noexcept:
        return self.used == other.used and not memcmp(self.arena, other.arena, self.used)

    cdef int launch_each(self, CUstream stream, bint wait) except -1:
        """Plain launches. With `wait`, each has finished before the next."""
        cdef Api* api = self.device.api
        cdef Node* node = NULL
        cdef CUresult code = CUDA_SUCCESS
        cdef Py_ssize_t done = 0, end
        cdef void** pointers = <void**>malloc((self.most_parameters + 1) * sizeof(void*))
        if pointers == NULL:
            raise MemoryError
        try:
            while done < self.count:
                if done:
                    PyErr_CheckSignals()
                end = min(done + LAUNCHES_PER_SIGNAL_CHECK, self.count)
                with nogil:
                    while done < end and code == CUDA_SUCCESS:
                        node, done = &self.nodes[done], done + 1
                        point_at_parameters(node, self.arena, pointers)
                        if node.handle == NULL:
                            code = (<Function>node.function).subgraph.launch(stream)
                        else:
                            code = call_driver(api, node.handle, &node.shape, stream, pointers, 1)
                        if wait and code == CUDA_SUCCESS:
                            code = api.cuStreamSynchronize(stream)
                if code != CUDA_SUCCESS:
                    doing = f"{'Running' if wait else 'Launching'} {<str>node.name}, launch {done} of {self.count}"
                    raise self.device.driver.error(code, doing, remedies.after_waiting(code) if wait else None)
        finally:
            free(pointers)
        return 0


cdef int append_all(Sequence target, Sequence source, dict successors) except -1:
    """`successors` has the functions that take the place of some of the source's."""
    cdef Function function
    cdef Node* node
    cdef Py_ssize_t index
    reserve(target, target.count + source.count, target.used + source.used + 1)
    cdef void** pointers = <void**>malloc((source.most_parameters + 1) * sizeof(void*))
    if pointers == NULL:
        raise MemoryError
    try:
        for index in range(source.count):
            node = &source.nodes[index]
            function = successors.get(<object>node.function, <object>node.function)
            if successors and node.handle != NULL:
                check_on_device(&node.shape, function, <str>node.name)
            point_at_parameters(node, source.arena, pointers)
            target.append(function, <Layout>node.layout, <str>node.name, &node.shape, pointers)
    finally:
        free(pointers)
    return 0


cdef int reserve(Sequence sequence, Py_ssize_t count, size_t nbytes) except -1:
    cdef void* larger
    if count > sequence.capacity:
        count = max(count, 4 * sequence.capacity)
        larger = realloc(sequence.nodes, count * sizeof(Node))
        if larger == NULL:
            raise MemoryError
        sequence.nodes, sequence.capacity = <Node*>larger, count
    if nbytes > sequence.room:
        nbytes = max(nbytes, 4 * sequence.room)
        larger = realloc(sequence.arena, nbytes)
        if larger == NULL:
            raise MemoryError
        sequence.arena, sequence.room = <char*>larger, nbytes
    return 0


cdef void gather_parameters(Layout layout, void** pointers, char* target) noexcept:
    """The padding is zeroed, so that equal parameters have equal bytes."""
    cdef Py_ssize_t index
    cdef Slot* slot
    cdef uint64_t word
    for index in range(layout.count):
        slot = &layout.slots[index]
        if 0 < slot.size <= 8:
            memcpy(&word, pointers[index], 8)  # each parameter has whole words to itself
            (<uint64_t*>(target + slot.offset))[0] = word & (~0ULL >> (64 - 8 * slot.size))
        elif slot.size:
            (<uint64_t*>(target + slot.offset))[(slot.size - 1) // 8] = 0
            memcpy(target + slot.offset, pointers[index], slot.size)


cdef void point_at_parameters(Node* node, char* arena, void** pointers) noexcept nogil:
    cdef Py_ssize_t index
    for index in range((<Layout>node.layout).count):
        pointers[index] = arena + node.offset + (<Layout>node.layout).slots[index].offset
