"""The host's two hot paths of a metric ring: launching a record, and reading finished ones.

`metrics/kernel.py` describes the memory that both sides share.
"""

from os import getpid

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_FromStringAndSize, PyByteArray_Resize
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from ricci._core.device.device cimport Device
from ricci._core.launch.integers cimport int_value, is_int
from ricci._core.memory.array cimport MAX_DIMS, ArrayBase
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
from ricci._base.lazy import np
from ricci._base.values import as_integer, flag
from ricci._base.wording import counted, describe, type_name
from ricci._core.launch.batch import Batch
from ricci.errors import ArgumentError, RicciError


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

cpdef enum Mark:
    BEGUN_BIT = 63  # of a long record's first word, which until the record is finished has its length

cdef enum:
    MAX_SCHEMAS = 1 << 16
    MAX_THREADS = 1024
    BYTES_BETWEEN_MOVES = 512  # A move costs a fence, so scalars share one.

cdef object BATCH = Batch
cdef str LABEL = "MetricRing.record"


@cython.final
cdef class Schema:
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
    cdef object allocation, kernel, state, process, ndarray, record_type
    cdef uint64_t generation, tail, most_dropped, reported
    cdef bint accepts, may_drop
    cdef bytearray unread  # finished records that have left the ring
    cdef Py_ssize_t since_move  # the bytes recorded since then
    cdef object batch  # the latest that was given a record
    cdef Py_ssize_t batch_length  # just after that record
    cdef dict earlier_batches  # the same length, for each batch before it
    cdef bint missed_batch  # a batch still held records at `close`, which `drain` has yet to report
    cdef list schemas
    cdef dict by_form, by_name  # `by_name` has each name's latest schema

    def __cinit__(self):
        self.schemas, self.by_form, self.by_name = [], {}, {}
        self.unread, self.earlier_batches = bytearray(), {}

    def _attach(self, kernel, ArrayBase pinned not None, state, uint64_t generation, bint may_drop, record_type):
        self.ndarray, self.record_type, self.may_drop, self.process = np.ndarray, record_type, may_drop, getpid()
        self.host, self.allocation = <char*>pinned.host_address(), pinned.allocation
        self.device, self.nbytes = pinned.device, pinned.nbytes - RECORDS
        self.kernel, self.state, self.generation, self.accepts = kernel, state, generation, True

    def _refuse_records(self):
        self.accepts = False

    def _detach(self):
        self._skip_stopped()
        read_dropped(self)
        change_batch(self, None)
        self.missed_batch |= bool(self.earlier_batches)
        self.earlier_batches = {}
        self.host, self.allocation, self.accepts = NULL, None, False

    @property
    def _is_closed(self):
        return self.host == NULL

    @property
    def _is_inherited(self):
        return is_inherited(self)

    @property
    def dropped(self):
        """How many records have found no room so far."""
        self._require_own_process()
        return read_dropped(self)

    def record(self, name, array, step=None, batch=None):
        """record(name, array, step=None, batch=None)

        Queues a copy of `array` into the ring, as one launch on the array's stream or in `batch`. It never waits.

        Parameters
        ----------
        name : str
        array : array
            C-contiguous, of numbers or bools.
        step : int, optional
            It must fit in an int64.
        batch : Batch, optional
            The values are then read when the batch runs.

        Raises
        ------
        ArgumentError
            The array is on another device or larger than the ring, or the ring is closed.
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

        cdef Schema schema = <Schema>self.by_name.get(name)
        if schema is None or not has_schema(&view, schema):
            schema = intern_schema(self, name, array, &view)
        if not self.may_drop:
            self.since_move += schema.footprint
            if self.since_move > min(BYTES_BETWEEN_MOVES, self.nbytes // 8):
                self.since_move = schema.footprint
                collect(self)
        if view.device != NULL:
            launch(self, schema, array, step, batch)
        else:
            with self.device:  # host memory selects none
                launch(self, schema, array, step, batch)
        if self.host == NULL:
            raise RicciError(
                f"{LABEL}: the ring was closed during this call, so {name!r} may be missing. Close it later."
            )

    def drain(self, wait=False):
        """drain(wait=False)

        Removes and returns the finished records, in order.

        Parameters
        ----------
        wait : bool
            First waits for the whole device, so that every queued record is finished.

        Returns
        -------
        list of Record

        Raises
        ------
        RicciError
            Records were lost, unless the ring was made with `overflow="drop"`. The next call returns the others.
        """
        # This is compiled so that Ctrl-C cannot land between taking the records and returning them.
        self._require_own_process()
        if flag(wait, "MetricRing.drain: wait") and self.host != NULL:
            self._wait()
        collect(self)
        cdef uint64_t lost = read_dropped(self) - self.reported
        if lost and not self.may_drop:
            error = overflowed(self, lost)
            self.reported += lost
            raise error
        if self.missed_batch:
            self.missed_batch = False
            raise RicciError(
                "MetricRing.drain: the ring was closed while a batch still held records for it, so those are lost. "
                "The next drain returns all the others. Submit the batch first, as by `with ring, batch:`."
            )
        while True:
            taken, length = self.unread, len(self.unread)
            records = decode(self, taken, length)
            if self.unread is taken:  # or else a signal handler or another thread has drained them meanwhile
                self.unread = taken[length:]
                return records

    def _move_finished(self):
        """Never waits. Returns whether the ring is still open."""
        if self.host == NULL or is_inherited(self):
            return False
        move_finished(self)
        return True

    def _skip_stopped(self):
        """Gives up the records that were begun. Call it only while no launch is under way that could finish them."""
        cdef Py_ssize_t length
        while self.host != NULL:
            move_finished(self)
            length = begun_footprint(self)
            if not length:
                break
            consume(self, NULL, length)

    def _require_own_process(self):
        if is_inherited(self):
            raise ArgumentError(
                "This MetricRing was made before the process forked. Use it in the parent, or start the child with "
                "'spawn' and make a ring there."
            )


cdef bint is_inherited(RingBase ring) except -1:
    # In a forked child, a GPU's pinned memory is either unmapped or still the parent's.
    return ring.host != NULL and not ring.device.driver.uses_host_memory and ring.process != getpid()


cdef int collect(RingBase ring) except -1:
    if ring.host != NULL and not is_inherited(ring):
        move_finished(ring)
        if ring.device.driver.is_synchronous and begun_footprint(ring):
            ring._recover()
    return 0


cdef int move_finished(RingBase ring) except -1:
    """No Python runs here, so neither threads nor signal handlers need a lock."""
    cdef Py_ssize_t start = ring.tail % ring.nbytes, length = 0, footprint, before = len(ring.unread)
    while length < ring.nbytes:
        footprint = finished_footprint(ring, start + length)
        if not footprint or length + footprint > ring.nbytes:
            break
        length += footprint
    if length:
        if PyByteArray_Resize(ring.unread, before + length) < 0:
            raise MemoryError
        consume(ring, PyByteArray_AS_STRING(ring.unread) + before, length)
    return 0


cdef void consume(RingBase ring, char* target, Py_ssize_t length) noexcept:
    """Gives the oldest bytes back to the device, after copying them to `target` if there is one."""
    cdef char* records = ring.host + <Py_ssize_t>RECORDS
    cdef Py_ssize_t start = ring.tail % ring.nbytes, first = min(length, ring.nbytes - start)
    if target != NULL:
        memcpy(target, records + start, first)
        memcpy(target + first, records, length - first)
    memset(records + start, 0, first)  # so that old values cannot pass for a header
    memset(records, 0, length - first)
    ring.tail += length
    publish(ring.host + <Py_ssize_t>TAIL, ring.tail)


cdef list decode(RingBase ring, bytearray taken, Py_ssize_t length):
    cdef Py_ssize_t offset = 0
    cdef char* at
    cdef uint64_t* words
    cdef uint64_t packed
    cdef Schema schema
    records = []
    while offset < length:
        PyErr_CheckSignals()  # If Ctrl-C were handled just after the return, the records would be lost.
        at = PyByteArray_AS_STRING(taken) + offset  # Read each time, since adding records moves the buffer.
        words = <uint64_t*>at
        schema = ring.schemas[schema_index(words[0])]
        if schema.nbytes <= SHORT_VALUES:
            packed = joined(words + 2)
            values = PyByteArray_FromStringAndSize(<char*>&packed, schema.nbytes)
        else:
            values = PyByteArray_FromStringAndSize(at + <Py_ssize_t>HEADER, schema.nbytes)
        step = <object><int64_t>joined(words) if words[0] >> 32 & 1 else None
        array = ring.ndarray(schema.shape, schema.dtype, values)
        records.append(tuple.__new__(ring.record_type, (schema.name, step, array)))
        offset += schema.footprint
    PyErr_CheckSignals()
    return records


cdef object overflowed(RingBase ring, uint64_t lost):
    return RicciError(
        f"MetricRing.drain: {counted(lost, 'record')} found no room, because the device filled the ring's "
        f"{ring.nbytes:,} bytes faster than the host emptied them. The next drain returns all the others. "
        'Make the ring with a larger nbytes, or with overflow="drop" if gaps do no harm.'
    )


cdef inline int launch(RingBase ring, Schema schema, object array, object step, object batch) except -1:
    key = schema.key_with_step
    if step is None:
        key, step = schema.key, 0
    if batch is None:
        schema.launcher(ring.state, key, step, array, schema.boxed_nbytes)
    else:
        batch.add(schema.launcher, ring.state, key, step, array, schema.boxed_nbytes)
        if not ring.may_drop:
            if batch is not ring.batch:
                change_batch(ring, batch)
            ring.batch_length = len(batch)
    return 0


cdef int change_batch(RingBase ring, object batch) except -1:
    """Also forgets the batches that have become shorter, since those were submitted, frozen or discarded."""
    if ring.batch is not None:
        ring.earlier_batches[ring.batch] = ring.batch_length
    ring.earlier_batches = {each: length for each, length in ring.earlier_batches.items() if len(each) >= length}
    ring.batch = batch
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


cdef inline bint has_schema(View* view, Schema schema) except -1:
    cdef int axis
    if view.dtype != schema.code or view.ndim != len(schema.shape):
        return False
    for axis in range(view.ndim):
        if view.shape[axis] != <int64_t>schema.shape[axis]:
            return False
    return True


cdef Schema intern_schema(RingBase ring, str name, object array, View* view):
    shape = tuple([view.shape[axis] for axis in range(view.ndim)])
    form = name, view.dtype, shape
    cdef Schema schema = ring.by_form.get(form)
    if schema is None:
        if view.dtype not in dtypes.BY_CODE:
            raise not_numeric(name, array)
        schema = new_schema(ring, name, view.dtype, shape, view.high)
        # No Python runs from here on, so two threads cannot take one number.
        if len(ring.schemas) >= MAX_SCHEMAS:
            raise ArgumentError(
                f"{LABEL}: {name!r} is one too many, since a ring keeps {MAX_SCHEMAS:,} combinations of name, dtype "
                "and shape. Pass what changes as step=, or make a new ring."
            )
        schema.key = ring.generation << 32 | <uint64_t>(len(ring.schemas) + 1) << 1
        schema.key_with_step = schema.key | 1
        ring.schemas.append(schema)
        ring.by_form[form] = schema
    ring.by_name[name] = schema
    return schema


cdef Schema new_schema(RingBase ring, str name, uint32_t code, tuple shape, Py_ssize_t nbytes):
    cdef Schema schema = Schema.__new__(Schema)
    cdef Py_ssize_t units = (nbytes + HEADER - 1) // HEADER
    schema.name, schema.code, schema.shape, schema.nbytes, schema.boxed_nbytes = name, code, shape, nbytes, nbytes
    schema.footprint = HEADER + max(units, 1) * HEADER
    if schema.footprint > ring.nbytes:
        raise ArgumentError(
            f"{LABEL}: {name!r} needs {schema.footprint:,} bytes with its header, but this ring has {ring.nbytes:,}. "
            "Record less, or make the ring with a larger nbytes."
        )
    schema.dtype = dtypes.to_numpy(dtypes.name_of(code))
    schema.launcher = ring.kernel[1, 1 if nbytes <= SHORT_VALUES else min(2 * units, MAX_THREADS)]
    return schema


cdef inline Py_ssize_t schema_index(uint64_t word) noexcept:
    return <Py_ssize_t>(word >> 33) - 1


cdef inline uint64_t joined(uint64_t* words) noexcept:
    return <uint32_t>words[0] | words[1] << 32


cdef Py_ssize_t finished_footprint(RingBase ring, Py_ssize_t position) noexcept:
    """The bytes of the record at `position`, or 0 if any of it is yet to arrive."""
    cdef char* records = ring.host + <Py_ssize_t>RECORDS
    cdef Py_ssize_t offset, index = schema_index(acquire(records + position % ring.nbytes))
    if not 0 <= index < len(ring.schemas):
        return 0
    cdef Schema schema = <Schema>ring.schemas[index]
    for offset in range(8, SHORT_RECORD if schema.nbytes <= SHORT_VALUES else HEADER, 8):
        if not acquire(records + (position + offset) % ring.nbytes):
            return 0
    return schema.footprint


cdef Py_ssize_t begun_footprint(RingBase ring) noexcept:
    """The bytes of the oldest record if it is begun but not finished, and otherwise 0."""
    cdef uint64_t word = acquire(ring.host + <Py_ssize_t>RECORDS + ring.tail % ring.nbytes), bit = 1ULL << BEGUN_BIT
    return word ^ bit if word & bit else 0


cdef uint64_t read_dropped(RingBase ring) noexcept:
    if ring.host != NULL:  # a late store from another stream may lower the count for a moment
        ring.most_dropped = max(ring.most_dropped, acquire(ring.host + <Py_ssize_t>DROPPED))
    return ring.most_dropped
