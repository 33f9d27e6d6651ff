"""A sequence of launches with the arrays in it, which are ordered like those of one launch when it runs."""

from bisect import bisect_right

cimport cython
from cpython.exc cimport PyErr_Clear
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy

from ricci._core.memory.allocation cimport Allocation, ArrayBase
from ricci._core.device.blocks cimport Ambient, ambient
from ricci._core.device.device cimport enter, leave
from ricci._core.memory.dlpack cimport DL_CUDA
from ricci._driver cimport CUcontext, CUstream, is_known_uncaptured
from ricci._core.launch.executable cimport cached
from ricci._core.memory.operands cimport (
    add_operand,
    drop_operands,
    mapped_address,
    order_after,
    order_before,
    start_operands,
)
from ricci._core.launch.packing cimport BYTES, POINTER, SIZED, WORD, Layout, Struct
from ricci._core.device.queue cimport PER_THREAD_STREAM, Queue, ambient_exchange, canonical
from ricci._core.launch.tensor_map cimport TensorMap
from ricci._core.memory.torch_table cimport address_of
from ricci._core.memory.views cimport (
    FORM_ARRAY,
    FORM_EXCHANGE,
    FORM_OTHER,
    HOST,
    OWN,
    Reader,
    Strided,
    View,
    find_reader,
    read_array,
)

from ricci._core.memory.transfer import find_array
from ricci.errors import ArgumentError

cdef Ambient* around = ambient()


@cython.final
cdef class Recording:
    def __cinit__(self, Device device not None):
        self.sequence = Sequence(device)
        self.owners = []
        self.is_usual = not device.is_reference

    def __dealloc__(self):
        free(self.uses)

    cdef int make_room(self) except -1:
        cdef void* larger = realloc(self.uses, (4 * self.capacity + 16) * sizeof(Use))
        if larger == NULL:
            raise MemoryError
        self.uses, self.capacity = <Use*>larger, 4 * self.capacity + 16
        return 0

    cdef Use* new_use(self) except NULL:
        if self.count == self.capacity:
            self.make_room()
        self.count += 1
        return &self.uses[self.count - 1]

    cdef int note_value(self, Slot* slot, size_t offset, object value) except -1:
        """Notes the arrays in an argument that has been packed. The caller keeps the argument in `owners`."""
        cdef tuple field
        if type(value) is Struct:
            for field in (<Struct>value).arrays:
                self.note_array(&(<Layout>field[0]).slots[<Py_ssize_t>field[1]], offset + field[2], field[3])
        elif slot.kind in (WORD, POINTER, SIZED, BYTES) and value is not None and type(value) is not int:
            self.note_array(slot, offset, value)
        return 0

    cdef int note_array(self, Slot* slot, size_t offset, object value) except -1:
        cdef Reader reader
        cdef View view
        cdef uint64_t mapped
        cdef bint is_map = type(value) is TensorMap
        array = (<TensorMap>value).array if is_map else (<Strided>value).array if type(value) is Strided else value
        find_reader(array, &reader)
        if reader.form >= FORM_OTHER:
            return 0
        keeper = read_array(array, &reader, &view, self.stream, <str>slot.label)
        if view.empty:
            return 0
        if view.origin == HOST:
            mapped = mapped_address(view.address, view.low, view.high, array, <str>slot.label, self.sequence.device)
            if not is_map:
                memcpy(self.sequence.arena + offset, &mapped, sizeof(mapped))
        if reader.form == FORM_ARRAY:
            self.owners.append(keeper)
            self.is_usual &= view.device == <PyObject*>self.sequence.device
        elif reader.form != FORM_EXCHANGE or view.origin == HOST or self.exchange not in (NULL, reader.exchange):
            self.is_usual = False
        else:
            self.exchange = reader.exchange
        cdef PyObject* allocation = <PyObject*>keeper if reader.form == FORM_ARRAY else NULL
        self.new_use()[0] = Use(slot, offset, <PyObject*>value, <PyObject*>array, allocation, view.address, False)
        return 0

    cdef Recording copy(self):
        """With the same launches, and no arrays yet."""
        cdef Recording other = Recording(self.sequence.device)
        other.sequence, other.stream, other.forms = self.sequence.copy(), self.stream, {}
        other.is_usual, other.exchange = self.is_usual, self.exchange
        return other

    cdef int carry_over(self, Recording other, Use* use) except -1:
        """Takes one of the other's arrays as it is."""
        self.owners += (<object>use.value, <object>use.array, <object>use.slot.layout)
        if use.allocation != NULL:
            self.owners.append(<object>use.allocation)
        self.forms[<size_t>use.array] = other.forms[<size_t>use.array]
        self.new_use()[0] = use[0]
        return 0

    cdef int freeze(self) except -1:
        """Notes each array's form, and moves its first use to the front, so that a launch checks it once."""
        cdef Py_ssize_t index
        cdef Use use
        self.forms, seen = self.forms or {}, set()
        for index in range(self.count):
            use = self.uses[index]
            if <size_t>use.array not in self.forms:
                self.forms[<size_t>use.array] = form_of(<object>use.array, use.allocation != NULL, <str>use.slot.label)
            if (<size_t>use.array, use.address) not in seen:
                self.uses[index], self.uses[len(seen)] = self.uses[len(seen)], use
                seen.add((<size_t>use.array, use.address))
        self.distinct = len(seen)
        return 0

    cdef int read_arrays(self, Operands* operands, list spans) except -1:
        """Reads them again, since their streams are those of now. `spans` gets what each launch may touch."""
        cdef Reader reader
        cdef View view
        cdef Use* use
        cdef Py_ssize_t index
        starts = [self.sequence.nodes[index].offset for index in range(len(spans or ()))]
        for index in range(self.count if spans is not None or self.forms is None else self.distinct):
            use = &self.uses[index]
            if use.allocation != NULL:
                keeper = <object>use.allocation
                view.address, view.low, view.high = use.address, 0, (<ArrayBase>use.array).nbytes
                view.origin, view.device = OWN, <PyObject*>(<ArrayBase>use.array).device
                view.empty = view.readonly = False
                view.stream, view.exchange = NULL, NULL
            else:
                find_reader(<object>use.array, &reader)
                keeper = read_array(<object>use.array, &reader, &view, <object>operands.stream, <str>use.slot.label)
                if view.address != use.address:
                    remedy = "Discard the batch with close(), and add its launches again."
                    if self.forms is not None:
                        remedy = "Call graph.replace(x, x), or make the graph again."
                    raise ArgumentError(f"{<str>use.slot.label}: this array has moved in memory since. {remedy}")
            add_operand(operands, &view, keeper, NULL, <str>use.slot.label)
            if spans is not None and not view.empty:
                span = <object>use.slot.label, view.address + view.low, view.address + view.high, view.readonly
                spans[bisect_right(starts, use.offset) - 1].append(span)
        return 0

    cdef int run(self, object stream, Executable frozen, bint is_stale) except -1:
        """Launches everything: through `frozen` if given, and otherwise through the cache."""
        cdef CUstream handle = NULL
        if stream is None and find_usual_stream(self, &handle):
            return launch_sequence(self.sequence, handle, frozen, is_stale)
        return self.order_and_run(stream, frozen, is_stale)

    cdef int order_and_run(self, object stream, Executable frozen, bint is_stale) except -1:
        cdef Operands operands
        cdef CUcontext saved = NULL
        cdef Queue queue
        cdef Device device = self.sequence.device
        start_operands(&operands, stream)
        try:
            spans = [[] for _ in range(self.sequence.count)] if device.is_reference else None
            self.read_arrays(&operands, spans)
            enter(device, &saved)
            try:
                queue = order_before(&operands, device)
                try:
                    if device.is_reference:
                        device.driver.lend(*spans)
                    launch_sequence(self.sequence, queue.handle, frozen, is_stale)
                finally:
                    if device.is_reference:
                        device.driver.lend()
                    order_after(&operands, queue)
            finally:
                leave(device, saved)
        finally:
            drop_operands(&operands)
        return 0


cdef tuple form_of(object array, bint is_own, str label):
    if is_own:  # it may be closed
        return array.shape, None, (<ArrayBase>array).code, (0, array.nbytes)
    found = find_array(array, label)
    return found.shape, found.strides, found.code, found.span


cdef inline bint is_on(PyObject* allocation, PyObject* device, CUstream stream) noexcept:
    cdef PyObject* last = <PyObject*>(<Allocation>allocation).last
    return (
        last != <PyObject*>None and (<Queue>last).handle == stream and (<Queue>last).durable
        and <PyObject*>(<Queue>last).device == device
    )


cdef inline bint find_usual_stream(Recording self, CUstream* stream) except -1:
    """Whether the device is current and every array is on one stream, so that there is nothing to order."""
    cdef PyObject* device = <PyObject*>self.sequence.device
    cdef Exchange* exchange = self.exchange if self.exchange != NULL else <Exchange*>around.torch_exchange
    cdef CUcontext context = NULL
    cdef void* handle = NULL
    cdef Use* use
    cdef Py_ssize_t index
    if not self.is_usual or around.stream_blocks or (<Device>device).holds:
        return False
    (<Device>device).api.cuCtxGetCurrent(&context)
    if context != (<Device>device).context or (exchange == NULL and not ambient_exchange(&exchange)):
        return False
    if exchange != NULL and exchange.current_stream(DL_CUDA, (<Device>device).index, &handle) != 0:
        PyErr_Clear()
        return False
    stream[0] = canonical(<size_t>handle)
    for index in range(self.count if self.forms is None else self.distinct):
        use = &self.uses[index]
        if use.is_repeat and self.forms is None:
            continue
        if use.allocation != NULL:
            if not is_on(use.allocation, device, stream[0]):
                return False
        elif address_of(self.exchange, use.array) != use.address:
            return False
    return True


cdef inline int launch_sequence(Sequence sequence, CUstream stream, Executable frozen, bint is_stale) except -1:
    cdef Executable graph = frozen
    cdef bint runs_now = is_known_uncaptured(sequence.device.api, stream)
    if runs_now and not around.waits_for_each:
        if graph is None and <size_t>stream != PER_THREAD_STREAM:
            graph = cached(sequence, stream, False)
        if graph is not None and graph.launch(sequence if is_stale else None, stream, 1, "a graph"):
            return 0
    return sequence.launch_each(stream, runs_now and around.waits_for_each)
