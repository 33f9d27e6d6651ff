"""The reference device's memory: host buffers, and the table of them that accesses are checked against.

Finalizers free memory at any moment, so nothing here runs Python code while the table is changing.
"""

import os
from bisect import bisect_right

cimport cython
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset

cdef enum:
    ALIGNMENT = 512
    # Unused bytes on both sides, so that an overrun is caught before it reaches the next buffer.
    LEAST_MARGIN = 1 << 10
    MOST_MARGIN = 1 << 20
    # New arrays hold NaNs, so that reading what was never written shows. Huge ones stay untouched instead.
    POISON = 0xFF
    MOST_POISONED = 1 << 28

cdef list starts = []  # ascending
cdef list buffers = []  # in the same order
cdef object cached_snapshot = None
cdef uint64_t in_use = 0, total = 0


@cython.final
@cython.no_gc
cdef class Buffer:
    cdef void* storage
    cdef uint64_t start, nbytes

    def __dealloc__(self):
        free(self.storage)


cdef uint64_t capacity() except? 0:
    global total
    if not total:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 1 << 36
    return total


cdef uint64_t bytes_in_use() noexcept:
    return in_use


cdef uint64_t new_buffer(uint64_t nbytes, uint64_t alignment, bint poisoned) except? 0:
    """The address; 0 if there is no room."""
    global in_use, cached_snapshot
    if nbytes > capacity() - in_use:
        return 0
    cdef Buffer buffer = Buffer.__new__(Buffer)
    cdef uint64_t margin = min(max(nbytes, <uint64_t>LEAST_MARGIN), <uint64_t>MOST_MARGIN)
    alignment = max(alignment, <uint64_t>ALIGNMENT)
    poisoned = poisoned and nbytes <= MOST_POISONED
    cdef uint64_t room = nbytes + 2 * margin + alignment
    buffer.storage = malloc(room) if poisoned else calloc(room, 1)
    if buffer.storage == NULL:
        return 0
    buffer.start, buffer.nbytes = (<uint64_t>buffer.storage + margin + alignment - 1) & ~(alignment - 1), nbytes
    if poisoned:
        memset(<void*>buffer.start, POISON, nbytes)
    index = bisect_right(starts, buffer.start)
    starts.insert(index, buffer.start)
    buffers.insert(index, buffer)
    in_use += nbytes
    cached_snapshot = None
    return buffer.start


cdef bint drop_buffer(uint64_t address) except -1:
    global in_use, cached_snapshot
    cdef Py_ssize_t index = bisect_right(starts, address) - 1
    if index < 0 or starts[index] != address:
        return False
    in_use -= (<Buffer>buffers[index]).nbytes
    del starts[index], buffers[index]
    cached_snapshot = None
    return True


cdef bint is_allocated(uint64_t address, uint64_t nbytes) except -1:
    cdef Py_ssize_t index = bisect_right(starts, address) - 1
    if index < 0:
        return False
    cdef Buffer buffer = buffers[index]
    return nbytes <= buffer.nbytes and address - buffer.start <= buffer.nbytes - nbytes


def allocate(uint64_t nbytes, uint64_t alignment=1):
    """The address of zeroed memory; 0 if there is no room."""
    return new_buffer(nbytes, alignment, False)


def release(uint64_t address):
    drop_buffer(address)


def write(uint64_t address, bytes data not None):
    if not is_allocated(address, len(data)):
        raise ValueError("the write lies outside every buffer")
    memcpy(<void*>address, <const char*>data, len(data))


def snapshot():
    """The engine's table of all buffers, and an object that keeps them alive whoever releases them."""
    global cached_snapshot
    cdef Buffer buffer
    if cached_snapshot is not None:
        return cached_snapshot
    kept = buffers[:]
    table = bytearray(24 * len(kept))
    cdef uint64_t* row = <uint64_t*><char*>table
    for buffer in kept:
        row[0], row[1], row[2] = buffer.start, buffer.start + buffer.nbytes, buffer.start
        row += 3
    taken = bytes(table), kept
    if kept == buffers:  # a collection may have freed some meanwhile
        cached_snapshot = taken
    return taken
