# cython: binding=False, embedsignature=True, embedsignature.format=clinic
"""`Graph`: a frozen batch."""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from ricci._core.device.device cimport Active
from ricci._core.launch.executable cimport Executable
from ricci._core.memory.operands cimport Operands, drop_operands, refuse_immutable, start_operands
from ricci._core.launch.packing cimport POINTER, WORD, Layout, Slot, pack_object
from ricci._core.launch.recording cimport Use
from ricci._core.launch.sequence cimport Node
from ricci._core.device.stream cimport read_stream
from ricci._core.launch.tensor_map cimport TensorMap
from ricci._core.memory.views cimport Strided

from ricci import dtypes
from ricci._core.memory.transfer import find_array
from ricci._core.memory.views import strided
from ricci._wording import counted, describe
from ricci.errors import ArgumentError

cdef object FROM_BATCH = object()


@cython.final
cdef class Graph:
    """Launches frozen by `Batch.graph()`. It keeps their arrays and modules alive."""

    cdef Recording recording  # None if empty or closed; replaced, never changed, since a launch may be reading it
    cdef Executable executable
    cdef Recording installed  # what the executable's nodes hold
    cdef bint closed
    cdef object __weakref__

    def __cinit__(self, token=None):
        if token is not FROM_BATCH:
            raise ArgumentError("A Graph cannot be made directly. Use ricci.Batch().graph().")

    def launch(self, stream=None):
        """Runs it on `stream`, by default the one that a launch of its arrays would use."""
        recording, executable = self.recording, self.executable
        if recording is None:
            require_open(self)
            return
        chosen = recording.stream if stream is None else read_stream(stream)
        if recording is self.installed:
            recording.run(chosen, executable, False)
            return
        recording.run(chosen, executable, True)
        if executable.current.same_parameters(recording.sequence):
            self.installed = recording

    def replace(self, old, new):
        """Puts `new` wherever `old` is used, in tensor maps and packs too. On an error, nothing has changed."""
        require_open(self)
        before, after = require_array(old), require_array(new)
        if before.shape == after.shape and before.code == after.code and 0 in before.shape:
            return  # a graph has no use for an empty array
        if self.recording is None:
            raise not_used()
        self.recording, self.installed = rebound(self.recording, before, after), None

    def close(self):
        """Lets go of the arrays and modules. Launches under way still finish."""
        self.closed = True
        self.recording = self.installed = self.executable = None

    def __len__(self):
        return 0 if self.recording is None else self.recording.sequence.count

    def __bool__(self):
        return True

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def __reduce__(self):
        raise ArgumentError("A Graph belongs to its process and cannot be pickled. Make a new one there.")

    def __repr__(self):
        where = "" if self.recording is None else f" on {self.recording.sequence.device}"
        state = "closed" if self.closed else f"of {counted(len(self), 'launch', 'launches')}{where}"
        return f"<ricci.Graph {state}>"


cdef object new_graph(Recording recording):
    cdef Graph graph = Graph(FROM_BATCH)
    cdef Operands operands
    if recording is None:
        return graph
    start_operands(&operands, recording.stream)
    try:
        recording.read_arrays(&operands, None)  # refuses those that have changed
    finally:
        drop_operands(&operands)
    graph.executable = Executable(recording.sequence)
    with Active(recording.sequence.device):
        recording.sequence.device.check(graph.executable.build(), "Making a graph")
    recording.freeze()
    graph.recording = graph.installed = recording
    return graph


cdef int require_open(Graph graph) except -1:
    if graph.closed:
        raise ArgumentError("This Graph is closed. Make a new one.")
    return 0


cdef object require_array(object value):
    found = find_array(value, "replace")
    if found is None:
        raise ArgumentError(f"replace takes two arrays; got {describe(value)}. To change a scalar, use a Batch.")
    return found


cdef object not_used():
    return ArgumentError("replace: the old array is not used in this graph. Pass the one that it holds now.")


cdef object overlapping(str label):
    return ArgumentError(
        f"replace: {label} overlaps the old array without being it, and would be left behind. Make a new graph."
    )


cdef Recording rebound(Recording recording, object old, object new):
    cdef Recording fresh = recording.copy()
    cdef Use* use
    cdef Py_ssize_t index
    offsets, others, spans = set(), [], set()
    for index in range(recording.count):
        use = &recording.uses[index]
        offsets.add(use.offset)
        shape, strides, code, (low, high) = recording.forms[<size_t>use.array]
        span = use.address + low, use.address + high
        if use.array == <PyObject*>old.array or (use.address, shape, strides, code) == (
            old.address, old.shape, old.strides, old.code
        ):
            if (shape, code) != (new.shape, new.code):
                raise ArgumentError(
                    f"replace: the old array is {dtypes.name_of(code)} {shape}, but the new one is "
                    f"{dtypes.name_of(new.code)} {new.shape}. Make a new graph for it."
                )
            rebind(fresh, use, strides, new)
            spans.add(span)
        else:
            fresh.carry_over(recording, use)
            others.append((<str>use.slot.label, span))
    if not spans:
        raise not_used()
    for start, end in spans:
        for label, (low, high) in others:
            if low < end and start < high:
                raise overlapping(label)
        refuse_raw_addresses(recording, offsets, start, end)
    for label, (low, high) in others:
        if low < new.address + new.span[1] and new.address + new.span[0] < high:
            raise ArgumentError(
                f"replace: the new array overlaps {label}, and the two could never be told apart again. "
                "To swap two arrays, go through a third."
            )
    fresh.freeze()
    return fresh


cdef int rebind(Recording fresh, Use* use, object strides, object new) except -1:
    cdef Operands operands
    value = new.array
    if type(<object>use.value) is TensorMap:
        value = (<object>use.value).rebind(value)
    elif type(<object>use.value) is Strided or use.slot.may_be_strided:
        if new.strides != strides:
            raise ArgumentError(f"{<str>use.slot.label}: the new array has other strides, and the kernel's are frozen.")
        value = strided(value)
    start_operands(&operands, fresh.stream)
    try:
        pack_object(use.slot, value, fresh.sequence.arena + use.offset, &operands)
        for index in range(operands.count):
            operands.items[index].written = use.written
        refuse_immutable(&operands)
        if operands.device != NULL and operands.device != <PyObject*>fresh.sequence.device:
            raise ArgumentError(
                f"replace: the new array is on {<object>operands.device}, but the graph is on "
                f"{fresh.sequence.device}. Copy it there."
            )
    finally:
        drop_operands(&operands)
    fresh.owners += (value, <object>use.slot.layout)
    fresh.note_array(use.slot, use.offset, value, use.written)
    return 0


cdef int refuse_raw_addresses(Recording recording, set array_offsets, uint64_t start, uint64_t end) except -1:
    cdef Py_ssize_t index, position
    cdef Node* node
    cdef Slot* slot
    cdef uint64_t word
    for index in range(recording.sequence.count):
        node = &recording.sequence.nodes[index]
        for position in range((<Layout>node.layout).count):
            slot = &(<Layout>node.layout).slots[position]
            if slot.kind in (POINTER, WORD) and node.offset + slot.offset not in array_offsets:
                memcpy(&word, recording.sequence.arena + node.offset + slot.offset, sizeof(word))
                if start <= word < end:
                    raise overlapping(f"the raw address in {<str>slot.label}")
    return 0
