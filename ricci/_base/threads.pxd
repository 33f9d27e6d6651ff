# What the core needs on a Python without the GIL. With the GIL, none of it costs anything.
# docs/internals/threads.md has the rules.

from cpython.object cimport PyObject
from libc.stdint cimport uint64_t


cdef extern from "_base/threads.h":
    const bint FREE_THREADED "RICCI_FREE_THREADED"

    # Markers for the build, which runs every `def` under the core lock. They work only in a .pyx file.
    void hold_core_lock "ricci_hold_core_lock"() noexcept  # for the rest of the block
    void skip_core_lock "ricci_skip_core_lock"() noexcept  # for this `def`

    # For what a launch reads without the lock. Each read and each write is atomic, but `+=` needs the lock.
    ctypedef bint shared_bint "ricci_shared_int"
    ctypedef int shared_int "ricci_shared_int"
    ctypedef unsigned shared_unsigned "ricci_shared_unsigned"
    ctypedef Py_ssize_t shared_count "ricci_shared_count"
    ctypedef uint64_t shared_word "ricci_shared_word"
    ctypedef void* shared_pointer "ricci_shared_pointer"
    uint64_t increment_word "ricci_increment_word"(shared_word* word) noexcept  # gives the new value
    void raise_word "ricci_raise_word"(shared_word* word, uint64_t value) noexcept  # unless it is greater already

    # For a new object that lasts for ever and that every launch uses, so that threads do not contend for its count.
    void make_immortal "ricci_make_immortal"(object new) noexcept

    # For a table that must not keep its objects alive. Each object's finalizer must remove its entry.
    object weak_reference "ricci_weak_reference"(object target)
    object referent "ricci_referent"(object reference)  # None for None, and for an object that is being finalized

    # A new reference to the value, or to a copy of a dict or list that another thread could change. NULL on failure.
    PyObject* snapshot "ricci_snapshot"(PyObject* value) noexcept

    ctypedef struct Mutex "ricci_mutex":
        pass


cdef Mutex* core_lock() noexcept


cdef inline int forget_weak_entry(dict table, object key) except -1:
    """For a finalizer. While it waited for the lock, another thread may have put a live object in its place."""
    if not FREE_THREADED or referent(table.get(key)) is None:
        table.pop(key, None)
    return 0


cdef inline list referents(dict table):
    """The live objects of a table of weak references."""
    cdef list found = []
    for reference in table.values():
        if (target := referent(reference)) is not None:
            found.append(target)
    return found
