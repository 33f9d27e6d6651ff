"""Sums kernel times in C. CUPTI's buffer callbacks feed it from any thread, and never take the GIL."""

import os

cimport cython
from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int32_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcmp, memcpy, memset, strcmp, strlen

cdef extern from "<time.h>" nogil:
    cdef struct timespec:
        long long tv_sec
        long tv_nsec
    int TIME_UTC
    int timespec_get(timespec* now, int base)

cdef enum:
    KERNEL = 3
    CONCURRENT_KERNEL = 10
    BUFFER_BYTES = 1 << 20
    MAX_BUFFERS = 256
    BUCKETS = 4096
    MAX_SAMPLES = 8192  # for each kernel
    MAX_LAUNCHES = 200000

# The start of CUpti_ActivityKernel9 to 13, which all share it.
cdef struct Record:
    uint32_t kind
    uint8_t[2] configuration
    uint16_t registers
    uint32_t[2] cache
    uint64_t start
    uint64_t end
    uint64_t completed
    uint32_t device
    uint32_t context
    uint32_t stream
    int32_t[3] grid
    int32_t[3] block
    int32_t static_shared
    int32_t dynamic_shared
    uint32_t[2] local
    uint32_t correlation
    uint64_t grid_id
    const char* name

cdef struct Launch:
    uint64_t start
    uint64_t duration
    uint32_t kernel
    uint32_t device
    uint32_t stream
    uint32_t shared
    int32_t[3] grid
    int32_t[3] block

cdef struct Kernel:
    char* name
    Kernel* next_in_bucket
    Kernel* older
    uint32_t index
    uint32_t registers
    uint64_t count
    uint64_t total
    int32_t[3] grid
    int32_t[3] block
    bint grid_varies
    bint is_ours
    uint64_t* samples
    size_t room

cdef struct Sums:
    Kernel* buckets[BUCKETS]
    Kernel* newest
    Launch* launches  # a ring
    uint64_t count
    uint64_t lost
    uint64_t random

ctypedef int (*NextRecord)(uint8_t* buffer, size_t size, Record** record) noexcept nogil

cdef const char* CHECK = "ricci_profile_check"
cdef const char* DELAY = "ricci_benchmark_delay"

INTERNAL_KERNELS = CHECK.decode(), DELAY.decode()
SAMPLES_KEPT = MAX_SAMPLES
LAUNCH_FORMAT = "=2Q4I6i"

# No Python runs under this lock: a finalizer could call the driver, and so wait for a callback.
cdef PyThread_type_lock lock = PyThread_allocate_lock()
cdef Sums* sink = NULL
cdef NextRecord next_record = NULL
cdef uint8_t* lent[MAX_BUFFERS]
cdef Accumulator listening = None


cdef Kernel* kernel_of(Sums* sums, const Record* record) noexcept nogil:
    # Names are compared by text, since CUPTI may reuse a name's address once its module is gone.
    cdef const char* name = record.name if record.name != NULL else <const char*>b"(unnamed)"
    cdef size_t length = strlen(name), code = 0, i
    for i in range(length):
        code = code * 31 + <uint8_t>name[i]
    cdef Kernel** bucket = &sums.buckets[code & (BUCKETS - 1)]
    cdef Kernel* kernel = bucket[0]
    while kernel != NULL:
        if strcmp(kernel.name, name) == 0:
            return kernel
        kernel = kernel.next_in_bucket
    kernel = <Kernel*>calloc(1, sizeof(Kernel) + length + 1)
    if kernel != NULL:
        kernel.name = <char*>memcpy(kernel + 1, name, length)
        kernel.index = sums.newest.index + 1 if sums.newest != NULL else 0
        kernel.registers = record.registers
        kernel.is_ours = strcmp(name, CHECK) == 0 or strcmp(name, DELAY) == 0
        memcpy(kernel.grid, record.grid, sizeof(kernel.grid))
        memcpy(kernel.block, record.block, sizeof(kernel.block))
        kernel.next_in_bucket, kernel.older = bucket[0], sums.newest
        bucket[0] = kernel
        sums.newest = kernel
    return kernel


@cython.cdivision(True)
cdef bint sample(Sums* sums, Kernel* kernel, uint64_t duration) noexcept nogil:
    """Reservoir sampling: each launch of the whole run is equally likely to be kept."""
    cdef uint64_t place = kernel.count
    cdef size_t room = kernel.room * 2 if kernel.room else 16
    cdef void* grown
    if place >= MAX_SAMPLES:
        sums.random = sums.random * 6364136223846793005ULL + 1442695040888963407ULL
        place = (sums.random >> 16) % (kernel.count + 1)
    elif place == kernel.room:
        grown = realloc(kernel.samples, room * sizeof(uint64_t))
        if grown == NULL:
            return False
        kernel.samples, kernel.room = <uint64_t*>grown, room
    if place < MAX_SAMPLES:
        kernel.samples[place] = duration
    return True


@cython.cdivision(True)
cdef void take(Sums* sums, const Record* record) noexcept nogil:
    cdef uint64_t duration = record.end - record.start
    # A time of zero was not collected.
    cdef Kernel* kernel = kernel_of(sums, record) if 0 < record.start <= record.end else NULL
    if kernel == NULL or not sample(sums, kernel, duration):
        sums.lost += 1
        return
    kernel.count += 1
    kernel.total += duration
    kernel.grid_varies |= memcmp(kernel.grid, record.grid, sizeof(kernel.grid)) != 0
    if kernel.is_ours:  # It must not take a place in the trace.
        return
    cdef Launch* launch = &sums.launches[sums.count % MAX_LAUNCHES]
    sums.count += 1
    launch.start, launch.duration, launch.kernel = record.start, duration, kernel.index
    launch.device, launch.stream = record.device, record.stream
    launch.shared = record.static_shared + record.dynamic_shared
    memcpy(launch.grid, record.grid, sizeof(launch.grid))
    memcpy(launch.block, record.block, sizeof(launch.block))


cdef uint8_t** slot_of(const uint8_t* buffer) noexcept nogil:
    cdef int i
    for i in range(MAX_BUFFERS):
        if lent[i] == buffer:
            return &lent[i]
    return NULL


cdef void buffer_requested(uint8_t** buffer, size_t* size, size_t* most_records) noexcept nogil:
    """Gives CUPTI a buffer, unless it already has MAX_BUFFERS. It then drops records, and counts them."""
    buffer[0] = NULL
    PyThread_acquire_lock(lock, WAIT_LOCK)
    cdef uint8_t** slot = slot_of(NULL)
    if slot != NULL and sink != NULL:
        buffer[0] = <uint8_t*>calloc(1, BUFFER_BYTES)
        slot[0] = buffer[0]
    PyThread_release_lock(lock)
    size[0] = BUFFER_BYTES if buffer[0] != NULL else 0
    most_records[0] = 0


cdef void buffer_completed(void* context, uint32_t stream, uint8_t* buffer, size_t size, size_t filled) noexcept nogil:
    cdef Record* record = NULL
    if buffer == NULL:
        return
    # CUPTI is called outside the lock, since it may hold its own while it asks for a buffer.
    while filled and next_record(buffer, filled, &record) == 0:
        if record.kind == KERNEL or record.kind == CONCURRENT_KERNEL:
            PyThread_acquire_lock(lock, WAIT_LOCK)
            if sink != NULL:
                take(sink, record)
            PyThread_release_lock(lock)
    PyThread_acquire_lock(lock, WAIT_LOCK)
    cdef uint8_t** slot = slot_of(buffer)
    if slot != NULL:  # otherwise the buffer belongs to an earlier client
        slot[0] = NULL
        free(buffer)
    PyThread_release_lock(lock)


cdef uint64_t wall_clock() noexcept nogil:
    cdef timespec now
    timespec_get(&now, TIME_UTC)
    return <uint64_t>now.tv_sec * 1000000000ULL + now.tv_nsec


cdef void ignore(void* data, int domain, uint32_t call, const void* details) noexcept nogil:
    pass


BUFFER_REQUESTED, BUFFER_COMPLETED = <uintptr_t>&buffer_requested, <uintptr_t>&buffer_completed
WALL_CLOCK, IGNORE = <uintptr_t>&wall_clock, <uintptr_t>&ignore


@cython.final
cdef class Accumulator:
    """Exact counts and totals for each kernel, a sample of its times, and the latest launches. Times are in ns."""

    cdef Sums sums

    def __cinit__(self):
        self.sums.launches = <Launch*>malloc(MAX_LAUNCHES * sizeof(Launch))
        if self.sums.launches == NULL:
            raise MemoryError

    def __dealloc__(self):
        cdef Kernel* kernel
        while self.sums.newest != NULL:
            kernel = self.sums.newest
            self.sums.newest = kernel.older
            free(kernel.samples)
            free(kernel)
        free(self.sums.launches)

    def add(self, bytes name not None, uint64_t start, uint64_t end, grid, block, int shared):
        """Counts a launch that CUPTI does not see."""
        cdef Record record
        memset(&record, 0, sizeof(record))
        record.name, record.start, record.end, record.dynamic_shared = name, start, end, shared
        record.grid, record.block = grid, block
        PyThread_acquire_lock(lock, WAIT_LOCK)
        take(&self.sums, &record)
        PyThread_release_lock(lock)

    @property
    def lost(self):
        """Records that came without their times."""
        return self.sums.lost

    def kernels(self):
        """For each kernel: index, name, count, total, samples, first grid, whether it varies, block, registers."""
        cdef Kernel copy
        cdef size_t kept
        cdef bytearray scratch = bytearray(MAX_SAMPLES * sizeof(uint64_t))
        cdef char* samples = scratch
        PyThread_acquire_lock(lock, WAIT_LOCK)
        cdef Kernel* kernel = self.sums.newest
        PyThread_release_lock(lock)
        found = []
        while kernel != NULL:
            PyThread_acquire_lock(lock, WAIT_LOCK)
            copy = kernel[0]
            kept = min(copy.count, <uint64_t>MAX_SAMPLES) * sizeof(uint64_t)
            if kept:
                memcpy(samples, copy.samples, kept)
            PyThread_release_lock(lock)
            if kept:
                shape = tuple(copy.grid), copy.grid_varies, tuple(copy.block)
                found.append((copy.index, copy.name, copy.count, copy.total, samples[:kept], *shape, copy.registers))
            kernel = copy.older
        return found

    def launches(self):
        """The latest launches in no order, each packed as LAUNCH_FORMAT."""
        cdef size_t size = min(self.sums.count, <uint64_t>MAX_LAUNCHES) * sizeof(Launch)
        cdef bytearray copy = bytearray(size)
        cdef char* target = copy
        PyThread_acquire_lock(lock, WAIT_LOCK)
        memcpy(target, self.sums.launches, size)
        PyThread_release_lock(lock)
        return copy


cdef class Scope:
    """Counts a profile's `with` blocks. Ctrl-C can land on the first line of an `__exit__` in Python, but not here."""

    cdef readonly int _open_blocks

    def __enter__(self):
        self._open_blocks += 1
        try:
            self._enter()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind, error, traceback):
        self._open_blocks -= 1
        try:
            self._leave(error)
        except BaseException as interruption:
            self._leave(interruption)
            raise


def listen(Accumulator accumulator not None, uintptr_t get_next_record):
    """Sends CUPTI's records to `accumulator`."""
    global listening, next_record, sink
    PyThread_acquire_lock(lock, WAIT_LOCK)
    next_record, sink = <NextRecord>get_next_record, &accumulator.sums
    # Buffers that never came back went to another client, which may still read them.
    memset(lent, 0, sizeof(lent))
    PyThread_release_lock(lock)
    listening = accumulator


def stop_listening():
    global listening, sink
    PyThread_acquire_lock(lock, WAIT_LOCK)
    sink = NULL
    PyThread_release_lock(lock)
    listening = None


def record_offsets():
    """Where each field is read from, by its name in cupti_activity.h."""
    cdef Record record
    cdef char* base = <char*>&record
    return {
        "kind": <char*>&record.kind - base,
        "registersPerThread": <char*>&record.registers - base,
        "start": <char*>&record.start - base,
        "end": <char*>&record.end - base,
        "deviceId": <char*>&record.device - base,
        "streamId": <char*>&record.stream - base,
        "gridX": <char*>record.grid - base,
        "blockX": <char*>record.block - base,
        "staticSharedMemory": <char*>&record.static_shared - base,
        "dynamicSharedMemory": <char*>&record.dynamic_shared - base,
        "name": <char*>&record.name - base,
    }


def _forget_other_threads():
    global lock, sink
    lock, sink = PyThread_allocate_lock(), NULL
    Py_INCREF(listening)  # a callback may have left it half written, so it is never freed


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
