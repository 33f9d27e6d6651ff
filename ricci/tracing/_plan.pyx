"""A trace as C repeats it. Its arrays are ordered like those of one launch; see docs/internals/ordering.md."""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from ricci._core.device.flags cimport LaunchFlags, launch_flags
from ricci._core.device.frameworks cimport Framework
from ricci._core.device.timeline cimport Timeline, advance
from ricci._core.device.usage cimport note_use
from ricci._core.launch.fast_path cimport (
    FAST_PARAMETERS,
    ArrayArgument,
    PackedCall,
    accept_number,
    pack_call,
    release_call,
)
from ricci._core.launch.library cimport Function, count_call, is_replaced
from ricci._core.launch.packing cimport POINTER, Layout, pack_object
from ricci._core.launch.sequence cimport call_driver
from ricci._core.launch.tensor_map cimport LAST_DRIVER_TO_OVERREAD, MAP_BYTES, READ_AHEAD_BIT
from ricci._core.memory.one_stream cimport (
    OneStream,
    find_one_stream,
    find_timeline,
    is_allocation_on,
    is_on,
    note_allocation,
)
from ricci._core.memory.operands cimport Operands, add_operand, add_variables, drop_operands, start_operands
from ricci._core.memory.ordering cimport KERNEL, Work, begin_work
from ricci._core.memory.transfer cimport repeat_pattern
from ricci._core.memory.views cimport Reader, Readers, View, all_readers, find_reader, read_array
from ricci._driver cimport CUDA_SUCCESS, CUtensorMap
from ricci.tracing.keys cimport ALIGNMENT

from ricci._base import remedies
from ricci.errors import ArgumentError


cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object sequence)


cdef enum:  # `steps.Kind`
    LAUNCH
    FILL
    COPY

cdef LaunchFlags* flags = launch_flags()
cdef Readers* readers = all_readers()


@cython.final
cdef class Plan:
    """Steps with their addresses and numbers left open.

    Each call gives the buffers that `labels` names, and the last of them is the scratch if there is any. `fixed` has
    the arrays that every call uses, each with its `Use`. The buffers in `changed` count as written, whatever the steps
    say.
    """

    def __cinit__(
        self, Device device not None, list steps, regions, list labels, list fixed, size_t scratch_bytes, changed=()
    ):
        cdef Program* program = &self.program
        self.device, self.steps, self.labels, self.fixed = device, steps, labels, fixed
        self.scratch_bytes, self.replaced_libraries = scratch_bytes, flags.replaced_libraries - 1
        patches = [list(regions.patches(step)) for step in steps]
        reserve(self, sum(map(len, patches)))
        program.api, program.clears_read_ahead = device.api, device.driver.release <= LAST_DRIVER_TO_OVERREAD
        self.spans, self.with_variables, moves = [], [], []
        written = bytearray([index in changed for index in range(len(labels))])
        for step, own in zip(steps, patches):
            add_step(self, step, own)
            spans = []
            for region, use in regions.spans(step):
                shift = 0 if region is None else region.offset - region.start
                may_write = use.is_written or not use.label  # what a raw address does is unknown
                spans.append((use.label, region and region.buffer, use.start + shift, use.end + shift, may_write))
                if region is not None and use.is_written:
                    written[region.buffer] = True
            (self.spans if step.kind == LAUNCH else moves).append(spans)
        self.spans += moves  # only launches take turns
        self.written = bytes(written)
        self.slots = slots_of(self)

    def __dealloc__(self):
        PyMem_Free(self.slots)

    @property
    def uses_variables(self):
        return len(self.with_variables) != 0

    def run(self, list buffers, given=()):
        """Queues the steps. `given` is what the formulas take."""
        self.launch(buffers, given)

    cdef bint is_current(self) except -1:
        """Whether the fixed arrays and the modules' variables are still where they were."""
        cdef Reader reader
        cdef View view
        if self.replaced_libraries != flags.replaced_libraries:
            for function in self.with_variables:
                if is_replaced(<Function>function):
                    return False
            self.replaced_libraries = flags.replaced_libraries
        for array, use in self.fixed:
            find_reader(array, &reader)
            try:
                read_array(array, &reader, &view, None, "")
            except ArgumentError:
                return False
            if view.address + view.low != use[0] or view.address + view.high != use[1]:
                return False
        return True

    cdef int pack_numbers(self, char* arena, object given) except -1:
        cdef Number number
        for number in self.program.numbers[:self.program.number_count]:
            value = (<object>number.formula)(given)
            if not accept_number(number.slot, <PyObject*>value, <uint64_t*>(arena + number.at)):
                pack_object(number.slot, value, arena + number.at, NULL)
        return 0

    cdef int launch(self, list buffers, object given) except -1:
        cdef Frame frame
        cdef Function function
        if len(buffers) != len(self.labels):
            raise ValueError(f"This plan has {len(self.labels)} buffers, but got {len(buffers)}.")
        if self.fixed:
            buffers = buffers + [array for array, _ in self.fixed]
        if not open_frame(&frame, &self.program, self.program.arena):
            raise MemoryError
        for function in self.with_variables:
            count_call(function, 1)
        try:
            self.pack_numbers(frame.arena, given)
            if not launch_on_one_stream(self, &frame, buffers):
                order_and_launch(self, &frame, buffers)
        finally:
            close_frame(&frame)
            for function in self.with_variables:
                count_call(function, -1)
        return 0

    cdef int repeat_and_report(self, Frame* frame, uint64_t* addresses, CUstream stream, bint waits) except -1:
        """The device's context must be current."""
        cdef CUresult code
        driver = self.device.driver
        loans = driver.loans if driver.wants_extents else None
        try:
            if driver.wants_extents:
                driver.lend(*[extents(self, spans, addresses) for spans in self.spans])
            with nogil:
                code = repeat(&self.program, frame, addresses, stream, waits)
        finally:
            if driver.wants_extents:
                driver.loans = loans
        if code != CUDA_SUCCESS:
            doing = f"{'Running' if waits else 'Launching'} {self.steps[frame.failed].name}"
            raise driver.error(code, doing, remedies.after_waiting(code) if waits else None)
        return 0


cdef int reserve(Plan plan, Py_ssize_t patches) except -1:
    """Points the program's arrays into one block of zeros."""
    cdef Program* program = &plan.program
    cdef size_t operations = len(plan.steps), numbers = 0, parameters = 0, nbytes = 0
    for step in plan.steps:
        numbers += len(step.numbers)
        parameters += len(step.parameters)
        nbytes += in_words(len(step.data))
    nbytes += operations * sizeof(Operation) + patches * sizeof(Patch) + numbers * sizeof(Number)
    plan.storage = bytearray(nbytes + parameters * sizeof(size_t))
    program.operations = <Operation*><char*>plan.storage
    program.patches = <Patch*>(program.operations + operations)
    program.numbers = <Number*>(program.patches + patches)
    program.offsets = <size_t*>(program.numbers + numbers)
    program.arena = <char*>(program.offsets + parameters)
    return 0


cdef inline size_t in_words(size_t nbytes) noexcept nogil:
    return (nbytes + 7) & ~7


cdef int add_step(Plan plan, object step, list patches) except -1:
    cdef Program* program = &plan.program
    cdef Operation* operation = &program.operations[program.operation_count]
    cdef bytes data = step.data, shape = step.shape
    cdef Function function = step.function
    cdef Slot* slot
    operation.kind, operation.offset, operation.nbytes = step.kind, program.nbytes, len(data)
    operation.first = operation[-1].first + operation[-1].count if program.operation_count else 0
    for parameter in step.parameters:
        program.offsets[operation.first + operation.count] = operation.offset + parameter.offset
        operation.count += 1
    memcpy(program.arena + operation.offset, <char*>data, len(data))
    if function is not None:
        operation.function = function.handle
        memcpy(&operation.shape, <char*>shape, sizeof(Shape))
        if function.variables is not None and function not in plan.with_variables:
            plan.with_variables.append(function)
    for patch in patches:
        at = operation.offset + patch.at
        program.patches[program.patch_count] = Patch(at, patch.buffer, patch.is_map, patch.offset)
        program.patch_count += 1
        plan.misalignment |= patch.alignment - 1
    for number in step.numbers:
        slot = &(<Layout?>number.layout).slots[<Py_ssize_t>number.position]
        formula = number.formula  # the step keeps it, like the layout
        program.numbers[program.number_count] = Number(slot, operation.offset + slot.offset, <PyObject*>formula)
        program.number_count += 1
    program.most_parameters = max(program.most_parameters, operation.count)
    program.nbytes += in_words(len(data))
    program.operation_count += 1
    return 0


cdef Slot* slots_of(Plan plan) except NULL:
    """The buffers and the fixed arrays as the parameters of one launch, for the fast path to check."""
    is_written = [*plan.written, *[use.is_written for _, use in plan.fixed]]
    cdef Slot* slots = <Slot*>PyMem_Calloc(len(is_written) + 1, sizeof(Slot))
    cdef Py_ssize_t index
    if slots == NULL:
        raise MemoryError
    for index in range(len(is_written)):
        slots[index].kind, slots[index].size, slots[index].may_be_strided = POINTER, 8, True
        slots[index].may_write = is_written[index]
        slots[index].misalignment = plan.misalignment if index < len(plan.labels) else 0
    return slots


cdef list extents(Plan plan, list spans, uint64_t* addresses):
    """What one step may touch, for the reference device."""
    cdef list found = []
    for label, buffer, start, end, may_write in spans:
        base = 0 if buffer is None else addresses[<Py_ssize_t>buffer]
        found.append((label or plan.labels[buffer], base + start, base + end, False, may_write))
    return found


cdef inline bint launch_on_one_stream(Plan plan, Frame* frame, list buffers) except -1:
    """Returns False, with nothing done, unless the device is current and there is nothing to order."""
    cdef PackedCall call
    cdef OneStream stream
    cdef ArrayArgument* argument
    cdef Function function
    cdef Device device = plan.device
    if len(buffers) > FAST_PARAMETERS or device.driver.wants_extents or flags.waits_for_each:
        return False
    call.readers, call.wants_fingerprints = readers, False
    try:
        if not pack_call(&call, plan.slots, PySequence_Fast_ITEMS(buffers), len(buffers), <PyObject*>device):
            return False
        if not find_one_stream(&stream, flags, device, call.exchange, None):
            return False
        if (call.has_own_arrays or plan.with_variables) and not find_timeline(&stream, device):
            return False
        for argument in call.arrays[:call.count]:
            if argument.allocation != NULL and not is_allocation_on(&stream, argument.allocation, argument.written):
                return False
        for function in plan.with_variables:
            if not is_on(&stream, function.variables, function.writes_variables):
                return False
        try:
            plan.repeat_and_report(frame, call.words, stream.handle, False)
        finally:
            note_work(plan, &call, &stream)
    finally:
        release_call(&call)
    return True


cdef inline int note_work(Plan plan, PackedCall* call, OneStream* stream) except -1:
    cdef ArrayArgument* argument
    cdef Function function
    cdef Timeline timeline = <Timeline>stream.timeline if stream.timeline != NULL else None
    cdef uint64_t tick = advance(timeline, flags) if timeline is not None else 0
    for function in plan.with_variables:
        note_use(function.variables, timeline, tick, function.writes_variables)
    for argument in call.arrays[:call.count]:
        if argument.allocation != NULL:
            note_allocation(argument.allocation, timeline, tick, argument.written)
        elif argument.written:
            (<Framework>call.framework).mark_written(<object>argument.array)
    return 0


cdef int order_and_launch(Plan plan, Frame* frame, list buffers) except -1:
    cdef Operands operands
    cdef Function function
    cdef Work work
    cdef uint64_t* addresses = <uint64_t*>PyMem_Malloc((len(buffers) + 1) * sizeof(uint64_t))
    if addresses == NULL:
        raise MemoryError
    start_operands(&operands, None)
    try:
        read_buffers(plan, buffers, &operands, addresses)
        for function in plan.with_variables:
            add_variables(&operands, function.variables, function, function.writes_variables)
        work = begin_work(&operands, plan.device, KERNEL)
        try:
            if work.capture is not None:
                work.capture.keep([step.function for step in plan.steps])
            with work.stream.active():
                waits = flags.waits_for_each and work.capture is None
                plan.repeat_and_report(frame, addresses, work.stream.handle, waits)
        finally:
            work.finish()
    finally:
        drop_operands(&operands)
        PyMem_Free(addresses)
    return 0


cdef int read_buffers(Plan plan, list buffers, Operands* operands, uint64_t* addresses) except -1:
    cdef Reader reader
    cdef View view
    cdef Py_ssize_t index, count = len(plan.labels)
    cdef str label
    for index, array in enumerate(buffers):
        label = plan.labels[index] if index < count else plan.fixed[index - count][1].label
        find_reader(array, &reader)
        keeper = read_array(array, &reader, &view, None, label)
        if view.address & plan.slots[index].misalignment & -<uint64_t>ALIGNMENT and not view.empty:
            raise ArgumentError(
                f"{label}: a kernel needs its arrays aligned to {plan.misalignment + 1} bytes, and this one is not. "
                "Pass a copy."
            )
        if view.readonly and plan.slots[index].may_write and not view.empty:
            raise ArgumentError(f"{label}: this array is read-only, but a kernel writes to it. Pass a copy.")
        addresses[index] = view.address
        add_operand(operands, &view, array, keeper, <char*>&addresses[index], label, plan.slots[index].may_write)
    return 0


cdef bint open_frame(Frame* frame, Program* program, const char* arena) noexcept nogil:
    """Returns False if there is no memory."""
    cdef size_t needed = program.nbytes + program.most_parameters * sizeof(void*)
    frame.arena = <char*>frame.room if needed <= sizeof(frame.room) else <char*>malloc(needed)
    if frame.arena == NULL:
        return False
    frame.pointers, frame.failed = <void**>(frame.arena + program.nbytes), 0
    memcpy(frame.arena, arena, program.nbytes)
    return True


cdef void close_frame(Frame* frame) noexcept nogil:
    if frame.arena != <char*>frame.room:
        free(frame.arena)


cdef CUresult repeat(Program* program, Frame* frame, uint64_t* addresses, CUstream stream, bint waits) noexcept nogil:
    """With `waits`, each operation has finished before the next."""
    cdef Patch patch
    cdef CUresult code = CUDA_SUCCESS
    cdef uint64_t address
    cdef int index
    for patch in program.patches[:program.patch_count]:
        address = addresses[patch.buffer] + patch.offset
        if not patch.is_map:
            memcpy(frame.arena + patch.at, &address, sizeof(address))
        elif (code := move_map(program, frame.arena + patch.at, address)) != CUDA_SUCCESS:
            return code
    for index in range(program.operation_count):
        code = perform(program, &program.operations[index], frame, stream)
        if waits and code == CUDA_SUCCESS:
            code = program.api.cuStreamSynchronize(stream)
        if code != CUDA_SUCCESS:
            frame.failed = index
            break
    return code


cdef inline CUresult perform(Program* program, Operation* operation, Frame* frame, CUstream stream) noexcept nogil:
    cdef uint64_t* words = <uint64_t*>(frame.arena + operation.offset)
    cdef int index
    if operation.kind == FILL:
        return repeat_pattern(program.api, words[0], words[1], <char*>&words[2], operation.nbytes - 16, stream)
    if operation.kind == COPY:
        return program.api.cuMemcpyAsync(words[0], words[1], words[2], stream)
    for index in range(operation.count):
        frame.pointers[index] = frame.arena + program.offsets[operation.first + index]
    return call_driver(program.api, operation.function, &operation.shape, stream, frame.pointers, 1)


cdef CUresult move_map(Program* program, char* data, uint64_t address) noexcept nogil:
    cdef char[MAP_BYTES + 64] room
    cdef uint64_t* aligned = <uint64_t*>((<size_t>room + 63) & -64)
    memcpy(aligned, data, MAP_BYTES)
    cdef uint64_t kept = aligned[1] | ~(1ULL << READ_AHEAD_BIT)
    cdef CUresult code = program.api.cuTensorMapReplaceAddress(<CUtensorMap*>aligned, <void*>address)
    if program.clears_read_ahead:
        aligned[1] &= kept
    memcpy(data, aligned, MAP_BYTES)
    return code
