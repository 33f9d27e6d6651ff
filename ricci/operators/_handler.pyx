"""The function that XLA calls for every operator. On a GPU it repeats a plan on XLA's stream, without the GIL."""

cimport cython
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free, malloc

from ricci._core.device.device cimport Active
from ricci._core.device.flags cimport LaunchFlags, launch_flags
from ricci._driver cimport CUDA_SUCCESS, CUcontext, CUresult, CUstream
from ricci.operators cimport xla
from ricci.tracing._plan cimport Frame, Plan, Program, close_frame, open_frame, repeat


cdef extern from *:
    """
    #include <stdatomic.h>
    #define ricci_publish(place, value) atomic_store_explicit((_Atomic(void*)*)(place), value, memory_order_release)
    #define ricci_published(place) atomic_load_explicit((_Atomic(void*)*)(place), memory_order_acquire)
    """
    void publish "ricci_publish"(void* place, void* value) noexcept nogil
    void* published "ricci_published"(void* place) noexcept nogil


cdef enum:
    BUCKETS = 4096
    STACK_BUFFERS = 64


cdef struct Target:  # a plan on one device
    Program* program
    char* arena  # with the call's numbers
    CUcontext context
    int device  # the GPU's index, or -1 for the CPU
    PyObject* plan


cdef struct Entry:
    int64_t number
    Entry* next
    PyObject* site
    Target* targets
    int target_count, inputs, buffers
    const int* alarm  # a word of pinned memory, which a kernel sets when a check has something to raise


# XLA never says that it is done with a program, so entries stay. They are only added, which needs no lock to read.
cdef Entry* buckets[BUCKETS]
cdef dict sites = {}
cdef LaunchFlags* flags = launch_flags()


@cython.final
cdef class Site:
    """What one call in a JAX program runs: a plan for each device with fixed numbers, or else a Python function.

    A plan's buffers are the call's first `inputs` arguments, and then its results. The function gets the GPU's index
    (-1 for the CPU), the stream's handle, and the addresses of all the arguments and results. `alarm` is the address
    of the word that `checks` look at, or 0.
    """

    cdef readonly int64_t number  # which the call has as its attribute
    cdef readonly bint may_be_captured
    cdef object function
    cdef list plans, arenas
    cdef tuple checks

    def __cinit__(self, int64_t number, list plans, given, int inputs, tuple checks, size_t alarm, function):
        cdef Plan plan
        cdef bytearray arena
        cdef Entry* entry = <Entry*>calloc(1, sizeof(Entry) + len(plans) * sizeof(Target))
        if entry == NULL:
            raise MemoryError
        self.plans, self.arenas, self.checks, self.function = plans, [], checks, function
        self.may_be_captured = plans and not checks and not flags.waits_for_each
        entry.site, entry.targets, entry.inputs = <PyObject*>self, <Target*>(entry + 1), inputs
        entry.alarm = <int*>alarm
        try:
            for plan in plans:
                arena = bytearray(plan.program.arena[:plan.program.nbytes] + bytes(8))
                plan.pack_numbers(arena, given)
                self.arenas.append(arena)
                index = -1 if plan.device.driver.uses_host_memory else plan.device.index
                with Active(plan.device):  # which creates the context
                    entry.targets[entry.target_count] = Target(
                        &plan.program, arena, plan.device.context, index, <PyObject*>plan)
                entry.target_count, entry.buffers = entry.target_count + 1, len(plan.labels)
        except BaseException:
            free(entry)
            raise
        while sites.setdefault(number, self) is not self:
            number ^= <int64_t>(<uint64_t>(number + 1) * 0x9E3779B97F4A7C15ULL >> 1)
        self.number = entry.number = number
        entry.next = buckets[<uint64_t>number % BUCKETS]
        publish(&buckets[<uint64_t>number % BUCKETS], entry)


cdef void* fail(xla.CallFrame* call, const char* message) noexcept nogil:
    cdef xla.ErrorRequest request = xla.ErrorRequest(sizeof(xla.ErrorRequest), NULL, message, xla.INTERNAL_ERROR)
    return call.functions.create_error(&request)


cdef void* fail_with(xla.CallFrame* call, object error) noexcept:
    return fail(call, f"{type(error).__name__}: {error}".encode("utf-8", "replace"))


cdef inline Entry* find(xla.CallFrame* call) noexcept nogil:
    if call.attributes.count != 1 or call.attributes.kinds[0] != xla.SCALAR_ATTRIBUTE:
        return NULL
    cdef int64_t number = (<int64_t*>call.attributes.items[0].value)[0]
    cdef Entry* entry = <Entry*>published(&buckets[<uint64_t>number % BUCKETS])
    while entry != NULL and entry.number != number:
        entry = entry.next
    return entry


cdef void* handle(xla.CallFrame* call, bint is_gpu, bint may_be_captured) noexcept nogil:
    cdef xla.Metadata* metadata
    cdef xla.StreamRequest stream = xla.StreamRequest(sizeof(xla.StreamRequest), NULL, call.context, NULL)
    cdef xla.DeviceRequest device = xla.DeviceRequest(sizeof(xla.DeviceRequest), NULL, call.context, -1)
    cdef void* error = NULL
    cdef int index
    if call.extensions != NULL and call.extensions.kind == xla.METADATA_EXTENSION:
        metadata = (<xla.MetadataExtension*>call.extensions).metadata
        metadata.version.major, metadata.version.minor = 0, 1
        metadata.traits = xla.MAY_BE_CAPTURED if may_be_captured else 0
        return NULL
    cdef Entry* entry = find(call)
    if entry == NULL:
        return fail(call, "This program calls a Ricci operator that this process has not traced with these shapes.")
    if is_gpu:
        error = call.functions.get_stream(&stream)
        error = error if error != NULL else call.functions.get_device(&device)
        if error != NULL:
            return error
    if not entry.target_count:
        return call_function(call, entry, device.index, <size_t>stream.stream)
    for index in range(entry.target_count):
        if entry.targets[index].device == device.index:
            return run(call, entry, &entry.targets[index], <CUstream>stream.stream)
    return fail(
        call, "A Ricci operator was traced for other devices than this one. Trace it inside `with jax.default_device`."
    )


cdef void* run(xla.CallFrame* call, Entry* entry, Target* target, CUstream stream) noexcept nogil:
    cdef uint64_t[STACK_BUFFERS] room
    cdef Frame frame
    cdef int index
    if call.arguments.count < entry.inputs or call.results.count < entry.buffers - entry.inputs:
        return fail(call, "This program gives a Ricci operator too few buffers. Trace it again.")
    cdef uint64_t* addresses = &room[0] if entry.buffers <= STACK_BUFFERS else <uint64_t*>malloc(8 * entry.buffers)
    cdef void* error
    if addresses == NULL or not open_frame(&frame, target.program, target.arena):
        error = fail(call, "There is no memory for a Ricci operator's parameters.")
    else:
        for index in range(entry.inputs):
            addresses[index] = <uint64_t>call.arguments.items[index].data
        for index in range(entry.inputs, entry.buffers):
            addresses[index] = <uint64_t>call.results.items[index - entry.inputs].data
        if target.device < 0:
            error = run_on_host(call, target, &frame, addresses)
        else:
            error = run_on_gpu(call, target, &frame, addresses, stream)
        if error == NULL and entry.alarm != NULL and entry.alarm[0]:
            error = run_checks(call, entry)
        close_frame(&frame)
    if addresses != room:
        free(addresses)
    return error


cdef inline void* run_on_gpu(
    xla.CallFrame* call, Target* target, Frame* frame, uint64_t* addresses, CUstream stream
) noexcept nogil:
    cdef CUcontext before = NULL
    target.program.api.cuCtxGetCurrent(&before)
    cdef CUresult code = CUDA_SUCCESS
    if before != target.context:
        code = target.program.api.cuCtxSetCurrent(target.context)
    if code == CUDA_SUCCESS:
        code = repeat(target.program, frame, addresses, stream, flags.waits_for_each)
    if before != target.context:
        target.program.api.cuCtxSetCurrent(before)
    return NULL if code == CUDA_SUCCESS else report_refusal(call, target, frame.failed, code)


# Apart, since a function that has Python variables takes the GIL whenever it returns.
cdef void* report_refusal(xla.CallFrame* call, Target* target, int step, CUresult code) noexcept with gil:
    plan = <Plan>target.plan
    return fail_with(call, plan.device.driver.error(code, f"Launching {plan.steps[step].name}"))


cdef void* run_on_host(xla.CallFrame* call, Target* target, Frame* frame, uint64_t* addresses) noexcept with gil:
    try:
        with Active((<Plan>target.plan).device):
            (<Plan>target.plan).repeat_and_report(frame, addresses, NULL, False)
    except BaseException as error:
        return fail_with(call, error)
    return NULL


cdef void* run_checks(xla.CallFrame* call, Entry* entry) noexcept with gil:
    try:
        for check in (<Site>entry.site).checks:
            check()
    except BaseException as error:
        return fail_with(call, error)
    return NULL


cdef void* call_function(xla.CallFrame* call, Entry* entry, int device, size_t stream) noexcept with gil:
    cdef int64_t index
    try:
        arguments = [<size_t>call.arguments.items[index].data for index in range(call.arguments.count)]
        results = [<size_t>call.results.items[index].data for index in range(call.results.count)]
        (<Site>entry.site).function(device, stream, arguments, results)
    except BaseException as error:
        return fail_with(call, error)
    return NULL


cdef void* on_host(xla.CallFrame* call) noexcept nogil:
    return handle(call, False, False)


cdef void* on_gpu(xla.CallFrame* call) noexcept nogil:
    return handle(call, True, False)


cdef void* on_gpu_or_in_graph(xla.CallFrame* call) noexcept nogil:
    return handle(call, True, True)


ON_HOST = PyCapsule_New(<void*>on_host, NULL, NULL)
ON_GPU = PyCapsule_New(<void*>on_gpu, NULL, NULL)
ON_GPU_OR_IN_GRAPH = PyCapsule_New(<void*>on_gpu_or_in_graph, NULL, NULL)
