"""Freed device memory, kept for the next array of about its size.

The driver's pool takes microseconds for each array, and gives its memory back to the system at every wait. Raising that
pool's threshold would change it for every library in the process.
"""

cimport cython
from cpython.time cimport monotonic
from libc.stdint cimport uint64_t

from ricci._core.device.device cimport Active
from ricci._core.device.flags cimport LaunchFlags, launch_flags
from ricci._core.device.timeline cimport advance, state_of
from ricci._core.device.usage cimport note_use
from ricci._driver cimport CUDA_SUCCESS

cdef enum:
    # No other library can take what is kept here, so it is a small share of the device's memory.
    SHARE = 64
    MAX_BYTES = 1 << 30
    MAX_SPARES = 4096
    # With less than an eighth of the device's memory free, only this much is kept.
    TIGHT_SHARE = 8
    TIGHT_BYTES = 32 << 20
    CLASS_BITS = 3  # a spare is less than an eighth larger than the array that gets it
    SMALLEST = 512
    SEARCHED = 16  # the newest of a class

cdef double SECONDS_BETWEEN_LOOKS = 0.1  # at the free memory, which takes the driver tens of microseconds
cdef LaunchFlags* flags = launch_flags()


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Spare:
    cdef object owner  # frees the memory when it is dropped
    cdef Usage usage
    cdef size_t nbytes
    cdef uint64_t tick


@cython.final
@cython.no_gc
cdef class Pool:
    cdef dict classes  # lists of spares, oldest first
    cdef size_t nbytes, count
    cdef bint is_tight
    cdef double next_look


cdef inline Pool pool_of(Device device):
    cdef Pool pool = <Pool>state_of(device).pool
    if pool is None:
        pool = state_of(device).pool = Pool.__new__(Pool)
        pool.classes = {}
    return pool


cdef inline size_t size_class(size_t nbytes) noexcept:
    cdef int shift = 0
    nbytes = max(nbytes, <size_t>SMALLEST) - 1
    while nbytes >> shift >> (CLASS_BITS + 1):
        shift += 1
    return (shift << CLASS_BITS) + (nbytes >> shift)


cdef bint keep_spare(Device device, object owner, Usage usage, size_t nbytes) except -1:
    """Returns False if the memory must be freed instead. RICCI_SYNC keeps none, so that a checker sees each free."""
    cdef Pool pool = pool_of(device)
    cdef Timeline timeline = usage.timeline
    if device.driver.is_synchronous or flags.waits_for_each or usage.next is not None or usage.graphs:
        return False
    if timeline is None or timeline.stream == NULL:
        return False
    cdef size_t limit = limit_for(pool, device, nbytes)
    cdef Spare spare = Spare.__new__(Spare)
    spare.owner, spare.usage, spare.nbytes, spare.tick = owner, usage, nbytes, advance(timeline, flags)
    note_use(usage, timeline, spare.tick, True)  # work that was queued by a raw address is over only after this tick
    if nbytes <= limit:
        pool.classes.setdefault(size_class(nbytes), []).append(spare)
        pool.nbytes, pool.count = pool.nbytes + nbytes, pool.count + 1
    shrink(pool, limit)
    return True


cdef inline int shrink(Pool pool, size_t limit) except -1:
    while pool.nbytes > limit or pool.count > MAX_SPARES:
        drop_oldest(pool)
    return 0


cdef int trim_spares(Device device) except -1:
    """For a wait, since another library may have filled the device after the last array was dropped."""
    cdef Pool pool = pool_of(device)
    return shrink(pool, limit_for(pool, device, 0))


cdef size_t limit_for(Pool pool, Device device, size_t nbytes) except? 0:
    cdef size_t free = 0, total = 0
    if pool.nbytes + nbytes > TIGHT_BYTES and monotonic() >= pool.next_look:
        pool.next_look = monotonic() + SECONDS_BETWEEN_LOOKS
        with Active(device):
            with nogil:
                code = device.api.cuMemGetInfo(&free, &total)
        pool.is_tight = code != CUDA_SUCCESS or free < total // TIGHT_SHARE
    return min(device.total_memory // SHARE, <size_t>(TIGHT_BYTES if pool.is_tight else MAX_BYTES))


cdef int drop_oldest(Pool pool) except -1:
    cdef list oldest = None, spares
    for spares in pool.classes.values():
        if spares and (oldest is None or (<Spare>spares[0]).tick < (<Spare>oldest[0]).tick):
            oldest = spares
    remove(pool, oldest, 0)
    return 0


cdef inline Spare remove(Pool pool, list spares, Py_ssize_t index):
    cdef Spare spare = spares.pop(index)
    pool.nbytes, pool.count = pool.nbytes - spare.nbytes, pool.count - 1
    return spare


cdef object take_spare(Device device, Timeline timeline, size_t nbytes):
    """The owner of memory that `timeline` can use without a wait, or None."""
    cdef Pool pool = pool_of(device)
    cdef list spares = pool.classes.get(size_class(nbytes))
    cdef Spare spare
    cdef Py_ssize_t index, count = 0 if spares is None else len(spares)
    for index in range(count - 1, max(count - SEARCHED, 0) - 1, -1):
        spare = spares[index]
        if spare.nbytes >= nbytes and (
            spare.usage.timeline is timeline or spare.usage.timeline.is_finished(spare.usage.used)
        ):
            return remove(pool, spares, index).owner
    return None


cpdef int drop_spares(Device device) except -1:
    state_of(device).pool = None
    return 0


def spare_bytes(Device device not None):
    return pool_of(device).nbytes
