"""A sequence of launches with the arrays in it, which are ordered like those of one launch when it runs."""

from bisect import bisect_right

cimport cython
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy

from ricci._core.device.flags cimport LaunchFlags, launch_flags
from ricci._core.device.recorder cimport current_recorder
from ricci._core.device.stream cimport chosen_stream
from ricci._core.device.timeline cimport Timeline, advance
from ricci._core.device.usage cimport note_use
from ricci._core.launch.executable cimport cached, can_use_graph
from ricci._core.launch.library cimport count_call
from ricci._core.launch.rehearsal cimport rehearse
from ricci._core.launch.packing cimport BYTES, POINTER, SIZED, WORD, Field, Struct
from ricci._core.launch.tensor_map cimport TensorMap
from ricci._core.launch.texture cimport TextureBase
from ricci._core.memory.array cimport ArrayBase
from ricci._core.memory.one_stream cimport (
    OneStream,
    find_one_stream,
    find_timeline,
    is_allocation_on,
    is_on,
    note_allocation,
)
from ricci._core.memory.operands cimport add_operand, add_variables, drop_operands, mapped_address, start_operands
from ricci._core.memory.ordering cimport KERNEL, Work, begin_work
from ricci._core.memory.tensors cimport PlainTensor, read_plain_tensor, tensor_fingerprint
from ricci._core.memory.views cimport (
    FORM_ARRAY,
    FORM_OTHER,
    HOST,
    OWN,
    Reader,
    Strided,
    View,
    find_reader,
    fingerprint_of,
    read_array,
)
from ricci._driver cimport CUstream

from ricci._core.launch import unrepeatable
from ricci._core.memory.transfer import find_array
from ricci.errors import ArgumentError

cdef LaunchFlags* flags = launch_flags()


@cython.final
cdef class Recording:
    def __cinit__(self, Device device not None):
        self.sequence = Sequence(device)
        self.owners, self.resources, self.raw_maps = [], [], []
        self.is_usual = not device.driver.wants_extents
        self.replaced_libraries = flags.replaced_libraries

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

    cdef object stream_with(self, object stream):
        """The stream of its launchers, which `stream` must not contradict."""
        device = self.sequence.device
        if stream is None or self.stream is None:
            return self.stream if stream is None else stream
        if chosen_stream(stream, device).handle != chosen_stream(self.stream, device).handle:
            raise ArgumentError(
                "A batch runs on one stream, but a launcher in it was configured with another. "
                "Leave stream= out of configure(), and pass it to submit()."
            )
        return stream

    cdef int append(
        self, Function function, Layout layout, str name, Shape* shape, void** pointers, tuple args
    ) except -1:
        """Adds a launch whose arguments have been packed. On an error, the recording is as it was."""
        cdef Py_ssize_t index, uses = self.count, maps = len(self.raw_maps)
        cdef size_t start = self.sequence.used, digest = self.sequence.digest
        self.sequence.append(function, layout, name, shape, pointers)
        try:
            for index in range(layout.count):
                self.note_value(&layout.slots[index], start + layout.slots[index].offset, args[index])
                self.note_handles(start + layout.slots[index].offset, args[index])
            self.owners.append(args)
        except BaseException:
            self.count, self.sequence.used, self.sequence.digest = uses, start, digest
            self.sequence.count -= 1
            del self.raw_maps[maps:]
            raise
        return 0

    cdef int extend(self, Recording other) except -1:
        """Adds the other's launches, whatever their stream and their branches."""
        cdef Use use
        cdef size_t start = self.sequence.used
        if other.sequence.device is not self.sequence.device:
            raise ArgumentError(
                f"This work would run on {other.sequence.device}, but the launches before it are on "
                f"{self.sequence.device}. Use one batch or graph for each device."
            )
        while self.capacity < self.count + other.count:
            self.make_room()
        self.owners.append([owners_of(&other.uses[index]) for index in range(other.count)])
        self.resources += other.resources
        maps = [(start + offset, each) for offset, each in other.raw_maps]
        self.sequence.extend(other.sequence)
        for use in other.uses[:other.count]:
            use.offset, use.is_repeat = start + use.offset, False
            self.new_use()[0] = use
        self.raw_maps += maps
        self.is_usual &= other.is_usual and (other.exchange == NULL or self.exchange in (NULL, other.exchange))
        self.replaced_libraries = min(self.replaced_libraries, other.replaced_libraries)
        if other.exchange != NULL:
            self.exchange, self.framework = other.exchange, other.framework
        return 0

    cdef int note_value(self, Slot* slot, size_t offset, object value) except -1:
        """Notes the arrays in an argument that has been packed. The caller keeps the argument in `owners`."""
        cdef Field field
        if type(value) is Struct:
            for field in (<Struct>value).fields[:(<Struct>value).count]:
                written = slot.may_write and field.slot.may_write
                self.note_array(field.slot, offset + field.offset, <object>field.value, written)
        elif slot.kind in (WORD, POINTER, SIZED, BYTES) and value is not None and type(value) is not int:
            self.note_array(slot, offset, value, slot.may_write)
        return 0

    cdef int note_array(self, Slot* slot, size_t offset, object value, bint written) except -1:
        cdef Reader reader
        cdef View view
        cdef uint64_t mapped
        cdef bint is_map = type(value) is TensorMap
        if type(value) is PointerTable:
            return self.note_table(slot, offset, value)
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
        elif view.ran_python or view.origin == HOST or self.exchange not in (NULL, reader.exchange):
            self.is_usual = False
        else:
            self.exchange, self.framework = reader.exchange, <Framework>reader.framework
        cdef PyObject* allocation = <PyObject*>keeper if reader.form == FORM_ARRAY else NULL
        cdef uint64_t form = fingerprint_of(&view) if allocation == NULL else 0
        self.new_use()[0] = Use(
            slot, offset, <PyObject*>value, <PyObject*>array, allocation, view.address, form, written, False, WHOLE, 0)
        return 0

    cdef int note_handles(self, size_t offset, object value) except -1:
        cdef Field field
        if type(value) is TensorMap and (<TensorMap>value).array is None:
            self.raw_maps.append((offset, value))
        elif isinstance(value, TextureBase):
            self.resources.append(value)
        elif type(value) is Struct:
            for field in (<Struct>value).fields[:(<Struct>value).count]:
                self.note_handles(offset + field.offset, <object>field.value)
        return 0

    cdef int note_table(self, Slot* slot, size_t offset, PointerTable table) except -1:
        cdef Py_ssize_t index, first = self.count
        for item in table.items:
            self.note_value(slot.pointee, offset, item)
        for index in range(first, self.count):
            self.uses[index].placement = LISTED
        self.note_array(slot, offset, table.array, slot.may_write)
        memcpy(self.sequence.arena + offset, &table.array.address, 8)  # noting a pinned item writes its own there
        return 0

    cdef Recording copy(self):
        """Copies a frozen recording."""
        cdef Recording other = Recording(self.sequence.device)
        cdef Py_ssize_t index
        other.sequence, other.stream = self.sequence.copy(), self.stream
        other.owners, other.forms, other.distinct = self.owners[:], self.forms[:], self.distinct
        other.resources, other.raw_maps = self.resources, self.raw_maps[:]
        other.is_usual, other.exchange, other.framework = self.is_usual, self.exchange, self.framework
        other.replaced_libraries, other.is_reloaded = self.replaced_libraries, self.is_reloaded
        for index in range(self.count):
            other.new_use()[0] = self.uses[index]
        return other

    cdef int freeze(self) except -1:
        """Notes each array's form, and moves its first use to the front, so that a launch checks it once."""
        cdef Py_ssize_t index
        cdef Use use
        forms, seen = {}, {}
        for use in self.uses[:self.count]:
            if <size_t>use.array not in forms:
                forms[<size_t>use.array] = form_of(<object>use.array, use.allocation != NULL, <str>use.slot.label)
        for index in range(self.count):
            use = self.uses[index]
            key = <size_t>use.array, use.address, use.fingerprint
            if key in seen:
                self.uses[<Py_ssize_t>seen[key]].written |= use.written
            else:
                self.uses[index], self.uses[len(seen)] = self.uses[len(seen)], use
                seen[key] = len(seen)
        self.distinct = len(seen)
        self.forms = [forms[<size_t>self.uses[index].array] for index in range(self.count)]
        self.owners = [owners_of(&self.uses[index]) for index in range(self.count)]
        return 0

    cdef int replace_uses(self, list positions, Recording fresh, tuple form) except -1:
        """Gives the uses at `positions` of a frozen one the arrays and the bytes of those in `fresh`."""
        cdef Use* use
        cdef Py_ssize_t index, position
        cdef size_t offset
        cdef list owners = [owners_of(&fresh.uses[index]) for index in range(fresh.count)]
        self.is_usual, self.exchange, self.framework = fresh.is_usual, fresh.exchange, fresh.framework
        for index, position in enumerate(positions):
            use, offset = &self.uses[position], self.uses[position].offset
            memcpy(self.sequence.arena + offset, fresh.sequence.arena + fresh.uses[index].offset, use.slot.size)
            use[0] = fresh.uses[index]
            use.offset, self.forms[position] = offset, form
            self.owners[position], owners[index] = owners[index], self.owners[position]  # the old ones go last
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
                view.empty = view.readonly = view.ran_python = False
                view.stream, view.framework = NULL, NULL
            else:
                find_reader(<object>use.array, &reader)
                keeper = read_array(<object>use.array, &reader, &view, <object>operands.stream, <str>use.slot.label)
                if view.address != use.address or fingerprint_of(&view) != use.fingerprint:
                    raise changed(<str>use.slot.label, view.address != use.address, self.forms is not None)
            add_operand(operands, &view, <object>use.array, keeper, NULL, <str>use.slot.label, use.written)
            if spans is not None and not view.empty:
                span = <object>use.slot.label, view.address + view.low, view.address + view.high, view.readonly
                spans[bisect_right(starts, use.offset) - 1].append((*span, use.written, <object>use.array))
        return 0

    cdef int run(self, object stream, Executable frozen, bint is_stale) except -1:
        """Launches everything: through `frozen` if given, and otherwise through the cache."""
        cdef Function function
        recorder = current_recorder() if flags.recorders else None
        if recorder is not None:
            recorder.add(self, stream)
            return 0
        while self.replaced_libraries != flags.replaced_libraries:
            reload(self)
        cdef Sequence sequence = self.sequence
        for function in sequence.with_variables:
            count_call(function, 1)
        try:
            if self.is_reloaded:
                frozen, is_stale = None, True
            if not run_on_one_stream(self, sequence, stream, frozen, is_stale):
                order_and_run(self, sequence, stream, frozen, is_stale)
        finally:
            for function in sequence.with_variables:
                count_call(function, -1)
        return 0


cdef tuple owners_of(Use* use):
    allocation = <object>use.allocation if use.allocation != NULL else None
    return <object>use.value, <object>use.array, <object>use.slot.layout, allocation


cdef int reload(Recording self) except -1:
    """Follows the modules whose variables a new instantiation has moved."""
    cdef uint64_t count = flags.replaced_libraries
    cdef Sequence before = self.sequence, after = before.reloaded()
    self.is_reloaded |= after is not before
    self.sequence, self.replaced_libraries = after, count
    return 0


cdef object changed(str label, bint has_moved, bint is_frozen):
    remedy = "Discard the batch with close(), and add its launches again."
    if is_frozen:
        remedy = "Call graph.replace(x, x), or make the graph again." if has_moved else "Make the graph again."
    change = "has moved in memory" if has_moved else "has been given another dtype, size or layout"
    return ArgumentError(f"{label}: this array {change} since. {remedy}")


cdef tuple form_of(object array, bint is_own, str label):
    if is_own:  # it may be closed
        return array.shape, None, (<ArrayBase>array).code, (0, array.nbytes)
    found = find_array(array, label)
    return found.shape, found.strides, found.code, found.span


cdef inline bint is_unchanged(Exchange* exchange, Use* use) noexcept:
    cdef PlainTensor tensor
    return (
        read_plain_tensor(exchange, use.array, &tensor)
        and tensor.address == use.address
        and tensor_fingerprint(&tensor) == use.fingerprint
    )


cdef inline bint run_on_one_stream(
    Recording self, Sequence sequence, object chosen, Executable frozen, bint is_stale
) except -1:
    """Returns False, with nothing done, unless the device is current and there is nothing to order."""
    cdef OneStream stream
    cdef Function function
    cdef Use* use
    cdef Py_ssize_t count = self.count if self.forms is None else self.distinct
    cdef bint skips_repeats = self.forms is None
    if not (self.is_usual and find_one_stream(&stream, flags, sequence.device, self.exchange, chosen)):
        return False
    if flags.waits_for_each or not find_timeline(&stream, sequence.device):
        return False
    cdef Timeline timeline = <Timeline>stream.timeline
    for function in sequence.with_variables:
        if not is_on(&stream, function.variables, function.writes_variables):
            return False
    for use in self.uses[:count]:
        if use.is_repeat and skips_repeats:
            continue
        if use.allocation != NULL:
            if not is_allocation_on(&stream, use.allocation, use.written):
                return False
        elif not is_unchanged(self.exchange, use):
            return False
    try:
        if not launch_as_graph(sequence, stream.handle, frozen, is_stale):
            sequence.launch_each(stream.handle, False)
    finally:
        tick = advance(timeline, flags)
        for function in sequence.with_variables:
            note_use(function.variables, timeline, tick, function.writes_variables)
        for use in self.uses[:count]:
            if use.is_repeat and skips_repeats:
                continue
            if use.allocation != NULL:
                note_allocation(use.allocation, timeline, tick, use.written)
            elif use.written:
                self.framework.mark_written(<object>use.array)
    return True


cdef int order_and_run(Recording self, Sequence sequence, object stream, Executable frozen, bint is_stale) except -1:
    cdef Operands operands
    cdef Function function
    cdef Work work
    cdef Device device = sequence.device
    start_operands(&operands, stream)
    try:
        is_rehearsed = flags.sanitizers and not device.driver.wants_extents
        spans = [[] for _ in range(sequence.count)] if device.driver.wants_extents or is_rehearsed else None
        self.read_arrays(&operands, spans)
        for function in sequence.with_variables:
            add_variables(&operands, function.variables, function, function.writes_variables)
        loans = device.driver.loans if device.driver.wants_extents else None
        work = begin_work(&operands, device, KERNEL)
        try:
            if work.capture is not None:
                unrepeatable.refuse(sequence.owners)
                work.capture.keep(sequence.functions)
                work.capture.keep(self.resources)
            if device.driver.wants_extents:
                device.driver.lend(*spans)
            elif is_rehearsed and work.capture is None:
                rehearse(sequence, spans, maps_of(self), work.stream)
            with work.stream.active():
                if flags.waits_for_each or is_rehearsed or not (
                    can_use_graph(work.stream) and launch_as_graph(sequence, work.stream.handle, frozen, is_stale)
                ):
                    sequence.launch_each(work.stream.handle, flags.waits_for_each and work.capture is None)
        finally:
            if device.driver.wants_extents:
                device.driver.loans = loans
            work.finish()
    finally:
        drop_operands(&operands)
    return 0


cdef list maps_of(Recording self):
    cdef Use use
    return self.raw_maps + [
        (use.offset, <object>use.value) for use in self.uses[:self.count] if type(<object>use.value) is TensorMap
    ]


cdef inline bint launch_as_graph(Sequence sequence, CUstream stream, Executable frozen, bint is_stale) except -1:
    cdef Executable graph = frozen if frozen is not None else cached(sequence, stream, False)
    return graph is not None and graph.launch(sequence if is_stale else None, stream, 1, "a graph")
