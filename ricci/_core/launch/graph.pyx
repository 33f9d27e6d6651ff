# cython: binding=False, embedsignature=True, embedsignature.format=clinic
"""`Graph`: a frozen batch, or what `ricci.capture()` has recorded."""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from ricci._core.device.device cimport Active
from ricci._core.device.stream cimport read_stream
from ricci._core.launch.executable cimport Executable
from ricci._core.launch.packing cimport POINTER, WORD, Layout, Slot, pack_object
from ricci._core.launch.recording cimport LISTED, PART, Use
from ricci._core.launch.sequence cimport Node, reserve
from ricci._core.launch.tensor_map cimport MAP_BYTES, TensorMap, map_at
from ricci._core.memory.operands cimport Operands, drop_operands, refuse_immutable, start_operands
from ricci._core.memory.views cimport Strided

from ricci import dtypes
from ricci._base.wording import counted, describe
from ricci._core.launch import refusals, unrepeatable
from ricci._core.launch.bindings import Binding, Bindings
from ricci._core.memory.transfer import find_array
from ricci._core.memory.views import strided
from ricci.errors import ArgumentError

cdef object FROM_BATCH = object()


@cython.final
cdef class Graph:
    """Launches frozen by `Batch.graph()` or `ricci.capture()`. It keeps their arrays and modules alive."""

    cdef Recording recording  # None if empty or closed
    cdef Executable executable
    cdef object bindings  # made by the first `replace`
    cdef Py_ssize_t launching  # calls that are reading the recording, which must then be copied to be changed
    cdef bint is_stale  # the executable's nodes may differ from the recording
    cdef bint is_finished, is_replacing, closed
    cdef object __weakref__

    def __cinit__(self, token=None):
        if token is not FROM_BATCH:
            raise ArgumentError("A Graph cannot be made directly. Use ricci.capture(), or a Batch's graph().")

    def launch(self, stream=None):
        """Runs the graph's launches.

        Parameters
        ----------
        stream : Stream, a torch or CuPy stream, or a handle
            By default the one that a single launch with all the graph's arrays would use.
        """
        chosen = read_stream(stream) if stream is not None else None
        recording, executable = self.recording, self.executable
        if recording is None:
            require_open(self)
            return
        cdef bint was_stale = self.is_stale
        self.launching += 1
        try:
            recording.run(recording.stream if chosen is None else chosen, executable, was_stale)
        finally:
            self.launching -= 1
            if was_stale:
                self.is_stale = recording is not self.recording or not executable.current.same_parameters(
                    recording.sequence)

    def replace(self, old, new):
        """Puts `new` wherever `old` is used, in tensor maps and packed structs too. An error changes nothing.

        A view of `old` becomes the same view of `new`.

        Parameters
        ----------
        old
            An array that the graph uses.
        new
            An array of the same shape, dtype and device. It may not overlap another of the graph's arguments.
        """
        require_open(self)
        before, after = require_array(old), require_array(new)
        if before.shape == after.shape and before.code == after.code and 0 in before.shape:
            return  # a graph has no use for an empty array
        if self.recording is None:
            raise not_used()
        if self.is_replacing:
            raise ArgumentError("replace: another thread is replacing an array in this Graph. Let one thread do that.")
        self.is_replacing = True
        try:
            replace_array(self, before, after)
        finally:
            self.is_replacing = False

    def close(self):
        """Lets go of the arrays and modules. Launches under way still finish."""
        self.closed = True
        self.recording = self.bindings = self.executable = None

    @property
    def _handle(self):
        """The `CUgraphExec`, for a benchmark to launch from C."""
        return 0 if self.executable is None else <size_t>self.executable.handle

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
    graph = unfinished_graph()
    finish_graph(graph, recording)
    return graph


cdef object unfinished_graph():
    return Graph(FROM_BATCH)


cdef int finish_graph(object unfinished, Recording recording) except -1:
    cdef Graph graph = unfinished
    cdef Operands operands
    if recording is None or graph.closed:
        graph.is_finished = True
        return 0
    unrepeatable.refuse(recording.sequence.owners)
    start_operands(&operands, recording.stream)
    try:
        recording.read_arrays(&operands, None)  # refuses those that have changed
    finally:
        drop_operands(&operands)
    graph.executable = Executable(recording.sequence)
    with Active(recording.sequence.device):
        recording.sequence.device.check(graph.executable.build(), "Making a graph")
    recording.freeze()
    graph.recording, graph.is_finished = recording, True
    return 0


cdef int require_open(Graph graph) except -1:
    if graph.closed:
        raise ArgumentError("This Graph is closed. Make a new one.")
    if not graph.is_finished:
        raise ArgumentError("This Graph is still being captured. Use it after the `with` block.")
    return 0


cdef object require_array(object value):
    found = find_array(value, "replace")
    if found is None:
        raise ArgumentError(f"replace takes two arrays; got {describe(value)}. To change a scalar, use a Batch.")
    return found


cdef object not_used():
    return ArgumentError("replace: the old array is not used in this graph. Pass the one that it holds now.")


cdef object binding_of(object found):
    return Binding(id(found.array), found.address, found.shape, found.strides, found.code, found.span, "")


cdef int replace_array(Graph graph, object old, object new) except -1:
    cdef Recording recording = graph.recording
    cdef Py_ssize_t position
    cdef Use use
    bindings = graph.bindings or index_bindings(recording)
    graph.bindings, positions = bindings, bindings.find(binding_of(old))
    views = bindings.find_views(binding_of(old), positions) if old.strides == new.strides else []
    if not (positions or views):
        raise not_used()
    cdef Recording fresh = Recording(recording.sequence.device)
    fresh.stream, fresh.is_usual = recording.stream, recording.is_usual
    fresh.exchange, fresh.framework = recording.exchange, recording.framework
    views_set = set(views)
    for position in positions + views:
        is_view = position in views_set
        before = old if is_view else bindings.bindings[position]
        if (before.shape, before.code) != (new.shape, new.code):
            raise ArgumentError(
                f"replace: the old array is {dtypes.name_of(before.code)} {before.shape}, but the new one is "
                f"{dtypes.name_of(new.code)} {new.shape}. Make a new graph for it."
            )
        use = recording.uses[position]
        if is_view:
            use.placement = max(use.placement, PART)
            use.shift += <int64_t>(use.address - <uint64_t>old.address)
        rebind(fresh, &use, before.strides, new)
    maps = moved_maps(recording, bindings.bindings[positions[0]] if positions else binding_of(old), new)
    positions += views
    bindings.check_replacement(positions, binding_of(old), binding_of(new))
    graph.bindings = None  # if Ctrl-C stops their update, they are made again from the recording
    bindings.replace(positions, binding_of(new))
    require_open(graph)
    # No other thread runs from here on, until the old array is dropped.
    if graph.launching:
        recording = recording.copy()
    graph.recording, graph.bindings, graph.is_stale = recording, bindings, True
    recording.replace_uses(positions, fresh, (new.shape, new.strides, new.code, new.span))
    for position, tensor_map in maps:
        offset = recording.raw_maps[position][0]
        recording.raw_maps[position] = offset, tensor_map
        memcpy(recording.sequence.arena + <size_t>offset, (<TensorMap>tensor_map).data, MAP_BYTES)
    return 0


cdef list moved_maps(Recording recording, object old, object new):
    """Positions in `raw_maps`, each with a map that points into `new` as its own does into `old`."""
    cdef TensorMap each
    found = []
    for position, (_, each) in enumerate(recording.raw_maps):
        if old.start <= each.layout.address < old.end:
            found.append((position, map_at(each, each.layout.address - old.address + new.address)))
    return found


cdef object index_bindings(Recording recording):
    cdef Use use
    cdef Py_ssize_t index, position
    cdef Node* node
    cdef Slot* slot
    cdef uint64_t word
    bindings, array_offsets, raw_addresses = [], set(), []
    for index in range(recording.count):
        use = recording.uses[index]
        bindings.append(Binding(<size_t>use.array, use.address, *recording.forms[index], <str>use.slot.label))
        array_offsets.add(use.offset)
    for index in range(recording.sequence.count):
        node = &recording.sequence.nodes[index]
        for position in range((<Layout>node.layout).count):
            slot = &(<Layout>node.layout).slots[position]
            if slot.kind in (POINTER, WORD) and node.offset + slot.offset not in array_offsets:
                memcpy(&word, recording.sequence.arena + node.offset + slot.offset, sizeof(word))
                raw_addresses.append((word, <str>slot.label))
    return Bindings(bindings, raw_addresses)


cdef int rebind(Recording fresh, Use* use, object strides, object new) except -1:
    """Packs `new` as `use` needs it, and adds it to `fresh`."""
    cdef Operands operands
    cdef size_t offset = fresh.sequence.used
    fresh.sequence.used += (use.slot.size + 7) & ~7
    reserve(fresh.sequence, 0, fresh.sequence.used)
    cdef Slot slot = use.slot[0]
    value = new.array
    if use.placement == LISTED:
        raise ArgumentError(f"{<str>slot.label}: the addresses of a list of arrays are frozen. Make a new graph.")
    if use.placement == PART:  # the view's own form was checked, and is the same in `new`
        slot.kind, slot.size, slot.dtype, slot.misalignment, slot.may_be_strided = POINTER, 8, 0, 0, True
    if use.placement != PART and type(<object>use.value) is TensorMap:
        value = (<object>use.value).rebind(value)
    elif type(<object>use.value) is Strided or slot.may_be_strided:
        if new.strides != strides:
            raise ArgumentError(f"{<str>slot.label}: the new array has other strides, and the kernel's are frozen.")
        value = strided(value)
    start_operands(&operands, fresh.stream)
    try:
        pack_object(&slot, value, fresh.sequence.arena + offset, &operands)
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
    fresh.owners.append(value)
    fresh.note_array(use.slot, offset, value, use.written)
    return point_at_view(fresh, use, offset) if use.placement == PART else 0


cdef int point_at_view(Recording fresh, Use* old, size_t offset) except -1:
    """Moves the newest use's parameter from the start of its array to where the view lies."""
    cdef Use* use = &fresh.uses[fresh.count - 1]
    cdef char* target = fresh.sequence.arena + offset
    cdef uint64_t address = (<uint64_t*>target)[0] + old.shift
    use.placement, use.shift = PART, old.shift
    if type(<object>old.value) is TensorMap:
        moved = map_at(<TensorMap>old.value, address)
        fresh.owners.append(moved)
        use.value = <PyObject*>moved
        memcpy(target, moved.data, MAP_BYTES)
    elif address & old.slot.misalignment:
        raise refusals.misaligned(<str>old.slot.label, address, old.slot.misalignment + 1)
    else:
        memcpy(target, &address, sizeof(address))
    return 0
