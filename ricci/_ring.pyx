"""The host's two hot paths of a metric ring: launching a record, and reading finished ones.

`metrics/kernel.py` describes the memory that both sides share.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_FromStringAndSize
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from ricci._core.memory.allocation cimport MAX_DIMS, ArrayBase
from ricci._core.device.device cimport Device
from ricci._core.launch.integers cimport int_value, is_int
from ricci._core.memory.views cimport (
    FORM_ARRAY,
    FORM_OTHER,
    FORM_STRIDED,
    Reader,
    Strided,
    View,
    find_reader,
    read_array,
)

from ricci import dtypes
from ricci._core.launch.batch import Batch
from ricci._values import as_integer
from ricci._wording import describe, type_name
from ricci.errors import ArgumentError


cdef extern from *:
    """
    #include <stdatomic.h>
    #define ricci_acquire(word) atomic_load_explicit((_Atomic uint64_t*)(word), memory_order_acquire)
    /* The full fence also covers the streaming stores of a large memset. */
    #define ricci_publish(word, value) \\
        (atomic_thread_fence(memory_order_seq_cst), atomic_store((_Atomic uint64_t*)(word), value))
    """
    uint64_t acquire "ricci_acquire"(void* word) noexcept
    void publish "ricci_publish"(void* word, uint64_t value) noexcept


cpdef enum Format:  # in bytes
    TAIL = 0
    DROPPED = 128
    RECORDS = 256
    HEADER = 16
    SHORT_VALUES = 8
    SHORT_RECORD = 32

cdef enum:
    MOST_KINDS = 1 << 16
    MOST_THREADS = 1024

cdef object BATCH = Batch, ndarray = None
cdef str LABEL = "MetricRing.record"


@cython.final
cdef class Kind:
    """A name with a dtype and a shape. Records carry only its number."""

    cdef uint32_t code
    cdef Py_ssize_t nbytes, footprint
    cdef str name
    cdef tuple shape
    cdef object dtype, launcher
    cdef object key, key_with_step, boxed_nbytes  # the kernel's arguments, so that a record makes no int


cdef class RingBase:
    """The compiled half of `MetricRing`."""

    cdef readonly Device device
    cdef readonly Py_ssize_t nbytes
    cdef char* host  # NULL once closed
    cdef object allocation, kernel, state
    cdef uint64_t generation, tail, most_dropped
    cdef bint accepts
    cdef list kinds
    cdef dict by_form, by_name  # the second has the kind that each name had last

    def __cinit__(self):
        self.kinds, self.by_form, self.by_name = [], {}, {}

    def _attach(self, kernel, ArrayBase pinned not None, state, uint64_t generation):
        self.host, self.allocation = <char*>pinned.host_address(), pinned.allocation
        self.device, self.nbytes = pinned.device, pinned.nbytes - RECORDS
        self.kernel, self.state, self.generation, self.accepts = kernel, state, generation, True

    def _refuse_records(self):
        self.accepts = False

    def _detach(self):
        read_dropped(self)
        self.host, self.allocation, self.accepts = NULL, None, False

    @property
    def dropped(self):
        """How many records have found no room so far."""
        return read_dropped(self)

    def record(self, name, array, step=None, batch=None):
        """record(name, array, step=None, batch=None)

        Queues a copy of `array` into the ring, as one launch on the array's stream or in `batch`. It never waits.
        """
        cdef Reader reader
        cdef View view
        cdef int overflow = 0
        if not self.accepts:
            raise ArgumentError(f"{LABEL}: this ring is closed. Make a new one.")
        if type(name) is not str:
            name = checked_name(name)
        if is_int(<PyObject*>step):
            int_value(<PyObject*>step, &overflow)
        if overflow or not (step is None or is_int(<PyObject*>step)):
            step = checked_step(step)
        if batch is not None and type(batch) is not BATCH:
            raise ArgumentError(f"{LABEL}: batch is {describe(batch)}. Pass a ricci.Batch, or None.")

        find_reader(array, &reader)
        if reader.form == FORM_STRIDED:
            return self.record(name, (<Strided>array).array, step, batch)
        if reader.form >= FORM_OTHER:
            raise ArgumentError(
                f"{LABEL}: {name!r} is {describe(array)}. Pass an array; a number on the host needs no ring."
            )
        read_array(array, &reader, &view, None, LABEL)
        if reader.form == FORM_ARRAY:
            complete_view(<ArrayBase>array, &view)
        if not view.contiguous:
            raise not_contiguous(name, array)
        if view.device != NULL and view.device != <PyObject*>self.device:
            raise ArgumentError(
                f"{LABEL}: {name!r} is on {<object>view.device}, but this ring is on {self.device}. "
                "Make a ring for each device, inside `with ricci.device(index):`."
            )

        cdef Kind kind = <Kind>self.by_name.get(name)
        if kind is None or not is_of_kind(&view, kind):
            kind = intern_kind(self, name, array, &view)
        if view.device != NULL:
            launch(self, kind, array, step, batch)
        else:
            with self.device:  # host memory selects none
                launch(self, kind, array, step, batch)

    def _take(self):
        """Moves the finished records out of the ring, as bytes. No Python runs here, so threads need no lock."""
        if self.host == NULL:
            return bytearray()
        cdef char* records = self.host + <Py_ssize_t>RECORDS
        cdef Py_ssize_t start = self.tail % self.nbytes, length = 0, footprint
        while length < self.nbytes:
            footprint = finished_footprint(self, start + length)
            if not footprint or length + footprint > self.nbytes:
                break
            length += footprint
        taken = PyByteArray_FromStringAndSize(NULL, length)
        if length:
            footprint = min(length, self.nbytes - start)
            move(PyByteArray_AS_STRING(taken), records + start, footprint)
            move(PyByteArray_AS_STRING(taken) + footprint, records, length - footprint)
            self.tail += length
            publish(self.host + <Py_ssize_t>TAIL, self.tail)
        return taken

    def _decode(self, bytearray taken not None, record_type):
        global ndarray
        if ndarray is None:
            from numpy import ndarray

        cdef char* at = PyByteArray_AS_STRING(taken)
        cdef char* end = at + len(taken)
        cdef uint64_t* words
        cdef uint64_t packed
        cdef Kind kind
        records = []
        while at < end:
            words = <uint64_t*>at
            kind = self.kinds[kind_index(words[0])]
            if kind.nbytes <= SHORT_VALUES:
                packed = joined(words + 2)
                values = PyByteArray_FromStringAndSize(<char*>&packed, kind.nbytes)
            else:
                values = PyByteArray_FromStringAndSize(at + <Py_ssize_t>HEADER, kind.nbytes)
            step = <object><int64_t>joined(words) if words[0] >> 32 & 1 else None
            records.append(tuple.__new__(record_type, (kind.name, step, ndarray(kind.shape, kind.dtype, values))))
            at += kind.footprint
        return records


cdef inline int launch(RingBase ring, Kind kind, object array, object step, object batch) except -1:
    key = kind.key_with_step
    if step is None:
        key, step = kind.key, 0
    if batch is None:
        kind.launcher(ring.state, key, step, array, kind.boxed_nbytes)
    else:
        batch.add(kind.launcher, ring.state, key, step, array, kind.boxed_nbytes)
    return 0


cdef object checked_name(object name):
    if not isinstance(name, str):
        raise ArgumentError(f"{LABEL}: the name is {describe(name)}. Pass a string, and then the array.")
    return str.__str__(name)


cdef object checked_step(object step):
    number = int(step) if isinstance(step, bool) else as_integer(step)
    if number is not None and -2**63 <= number < 2**63:
        return number
    raise ArgumentError(f"{LABEL}: step is {describe(step)}. Pass an integer that fits in int64, or None.")


cdef inline int complete_view(ArrayBase array, View* view) except -1:
    cdef int axis
    view.ndim = min(len(array.shape), MAX_DIMS)
    for axis in range(view.ndim):
        view.shape[axis] = array.shape[axis]
    if array.pinned:
        view.device = NULL
    return 0


cdef object not_contiguous(str name, object array):
    remedy = ".contiguous()" if type_name(array).startswith("torch.") else "a copy in C order"
    return ArgumentError(f"{LABEL}: {name!r} is a view that is not C-contiguous. Pass {remedy}.")


cdef object not_numeric(str name, object array):
    return ArgumentError(
        f"{LABEL}: the dtype of {name!r}, {getattr(array, 'dtype', 'unknown')}, cannot be recorded. "
        f"Convert it to one of {', '.join(dtypes.BY_NAME)}."
    )


cdef inline bint is_of_kind(View* view, Kind kind) except -1:
    cdef int axis
    if view.dtype != kind.code or view.ndim != len(kind.shape):
        return False
    for axis in range(view.ndim):
        if view.shape[axis] != <int64_t>kind.shape[axis]:
            return False
    return True


cdef Kind intern_kind(RingBase ring, str name, object array, View* view):
    shape = tuple([view.shape[axis] for axis in range(view.ndim)])
    form = name, view.dtype, shape
    cdef Kind kind = ring.by_form.get(form)
    if kind is None:
        if view.dtype not in dtypes.BY_CODE:
            raise not_numeric(name, array)
        kind = new_kind(ring, name, view.dtype, shape, view.high)
        # No Python runs from here on, so two threads cannot take one number.
        if len(ring.kinds) >= MOST_KINDS:
            raise ArgumentError(
                f"{LABEL}: {name!r} is one too many, since a ring keeps {MOST_KINDS:,} combinations of name, dtype "
                "and shape. Pass what changes as step=, or make a new ring."
            )
        kind.key = ring.generation << 32 | <uint64_t>(len(ring.kinds) + 1) << 1
        kind.key_with_step = kind.key | 1
        ring.kinds.append(kind)
        ring.by_form[form] = kind
    ring.by_name[name] = kind
    return kind


cdef Kind new_kind(RingBase ring, str name, uint32_t code, tuple shape, Py_ssize_t nbytes):
    cdef Kind kind = Kind.__new__(Kind)
    cdef Py_ssize_t units = (nbytes + HEADER - 1) // HEADER
    kind.name, kind.code, kind.shape, kind.nbytes, kind.boxed_nbytes = name, code, shape, nbytes, nbytes
    kind.footprint = HEADER + max(units, 1) * HEADER
    if kind.footprint > ring.nbytes:
        raise ArgumentError(
            f"{LABEL}: {name!r} needs {kind.footprint:,} bytes with its header, but this ring has {ring.nbytes:,}. "
            "Record less, or make the ring with a larger nbytes."
        )
    kind.dtype = dtypes.to_numpy(dtypes.name_of(code))
    kind.launcher = ring.kernel[1, 1 if nbytes <= SHORT_VALUES else min(2 * units, MOST_THREADS)]
    return kind


cdef inline Py_ssize_t kind_index(uint64_t word) noexcept:
    return <Py_ssize_t>(word >> 33) - 1


cdef inline uint64_t joined(uint64_t* words) noexcept:
    return <uint32_t>words[0] | words[1] << 32


cdef Py_ssize_t finished_footprint(RingBase ring, Py_ssize_t position) noexcept:
    """The bytes of the record at `position`, or 0 if any of it is yet to arrive."""
    cdef char* records = ring.host + <Py_ssize_t>RECORDS
    cdef Py_ssize_t offset, index = kind_index(acquire(records + position % ring.nbytes))
    if not 0 <= index < len(ring.kinds):
        return 0
    cdef Kind kind = <Kind>ring.kinds[index]
    for offset in range(8, SHORT_RECORD if kind.nbytes <= SHORT_VALUES else HEADER, 8):
        if not acquire(records + (position + offset) % ring.nbytes):
            return 0
    return kind.footprint


cdef inline void move(char* target, char* source, Py_ssize_t nbytes) noexcept:
    memcpy(target, source, nbytes)
    memset(source, 0, nbytes)  # so that old values cannot pass for a header


cdef uint64_t read_dropped(RingBase ring) noexcept:
    if ring.host != NULL:  # a late store from another stream may lower the count for a moment
        ring.most_dropped = max(ring.most_dropped, acquire(ring.host + <Py_ssize_t>DROPPED))
    return ring.most_dropped
