# cython: binding=False, embedsignature=True, embedsignature.format=clinic
"""`Batch`: launches that are queued in C, and submitted as one graph."""

cimport cython
from cpython.object cimport PyObject, PyTypeObject
from libc.string cimport memset

from ricci._base.threads cimport hold_core_lock
from ricci._core.device.frameworks cimport Framework
from ricci._core.device.stream cimport read_stream
from ricci._core.launch.fast_path cimport ArrayArgument, PackedCall, pack_call, release_call
from ricci._core.launch.graph cimport new_graph
from ricci._core.launch.launcher cimport (
    LastFunction,
    Launcher,
    add_to_recording,
    bound,
    expanded,
    is_usual,
    needs_binding,
)
from ricci._core.launch.library cimport Function, is_replaced
from ricci._core.launch.packing cimport Layout
from ricci._core.launch.recording cimport USE_HASH_BITS, WHOLE, Recording, Use
from ricci._core.launch.shape cimport Shape
from ricci._core.memory.views cimport Readers, all_readers

from ricci._base.wording import counted, describe
from ricci.errors import ArgumentError


cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object sequence)


cdef extern from *:
    """
    /* Cython would gather the arguments in a tuple, which costs a quarter of a whole call. */
    static PyMethodDef ricci_add = {
        "add", NULL, METH_FASTCALL | METH_KEYWORDS,
        "add($self, launcher, /, *args, **keywords)\\n--\\n\\n"
        "Checks and queues `launcher(*args, **keywords)`. Its arrays are kept alive until they are submitted.\\n\\n"
        "Parameters\\n----------\\n"
        "launcher : Launcher\\n    Such as `kernel[grid, block]`.\\n"
        "*args, **keywords\\n    The kernel's arguments. If one is refused, the queue stays as it was."
    };
    static int ricci_install_add(PyTypeObject* type, void* function) {
        ricci_add.ml_meth = (PyCFunction)function;
        PyObject* method = PyDescr_NewMethod(type, &ricci_add);
        int result = method ? PyDict_SetItemString(type->tp_dict, "add", method) : -1;
        Py_XDECREF(method);
        PyType_Modified(type);
        return result;
    }
    """
    int install_add "ricci_install_add"(PyTypeObject* kind, void* function) except -1

cdef Readers* readers = all_readers()
cdef Layout no_parameters = Layout((), (), (), 0)


@cython.final
cdef class Batch:
    """Batch()

    Launches that run together, in order, for a fraction of the host time of launching each.

    `with Batch() as batch:` submits at the end, or discards the queue after an exception. A batch belongs to one
    thread at a time.
    """

    cdef Recording recording  # None while empty
    cdef bint is_busy  # a call is under way, which another thread or a signal handler must not disturb

    def submit(self, stream=None):
        """Runs the queued launches in order, and empties the queue.

        Parameters
        ----------
        stream : Stream, a torch or CuPy stream, or a handle
            By default the one that a single launch with all the batch's arrays would use.
        """
        chosen = read_stream(stream) if stream is not None else None
        claim(self)
        cdef Recording recording = self.recording
        try:
            if recording is not None:
                if recording.stream is not None:
                    chosen = recording.stream_with(chosen)
                self.recording = None
                recording.run(chosen, None, True)
        except ArgumentError:
            self.recording = recording  # nothing was launched
            raise
        finally:
            self.is_busy = False

    def _submit_branches(self, tuple waits):
        """Submits launches of which each waits only for those at the positions given for it.

        The graph is found by the identity of `waits`.
        """
        cdef Recording recording = self.recording
        if recording is None or len(waits) != recording.sequence.count:
            raise ArgumentError("Each launch of the batch needs its list of those that it waits for.")
        recording.sequence.waits = waits
        recording.sequence.digest ^= <size_t><PyObject*>waits << 8
        self.submit()

    def _extend(self, Recording step not None):
        """Queues what a recorder was given."""
        cdef Recording whole = Recording(step.sequence.device) if self.recording is None else self.recording
        whole.extend(step)
        self.recording = whole

    def _add_subgraph(self, Function function not None, str name not None):
        """Queues a function that stands for a `Subgraph`. Earlier launches must name the arrays that it uses."""
        cdef Shape shape
        memset(&shape, 0, sizeof(shape))
        if function.subgraph is None or self.recording is None or self.recording.sequence.device is not function.device:
            raise ArgumentError("A subgraph must follow a launch on its own device.")
        self.recording.sequence.append(function, no_parameters, name, &shape, NULL)

    def graph(self):
        """Freezes the queue, scalars included, into a `Graph`, and empties it."""
        claim(self)
        try:
            graph = new_graph(self.recording)
            self.recording = None
        finally:
            self.is_busy = False
        return graph

    def close(self):
        """Discards the queue."""
        claim(self)
        self.is_busy, self.recording = False, None

    def __len__(self):
        return 0 if self.recording is None else self.recording.sequence.count

    def __bool__(self):
        return True  # so that `batch or ...` does not take an empty one for none

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        if kind is None:
            self.submit()
        else:
            self.close()

    def __reduce__(self):
        raise ArgumentError("A Batch belongs to its process and cannot be pickled. Make a new one there.")

    def __repr__(self):
        where = "" if self.recording is None else f" on {self.recording.sequence.device}"
        return f"<ricci.Batch of {counted(len(self), 'launch', 'launches')}{where}>"


cdef object add(Batch batch, PyObject** args, Py_ssize_t count, PyObject* keywords):
    hold_core_lock()
    if count == 1 and keywords == NULL and <void*>args[0].ob_type == <void*>Launches:
        return add_all(batch, <Launches>args[0])
    if not count or <void*>args[0].ob_type != <void*>Launcher:
        raise ArgumentError(
            f"Batch.add takes a launcher and then its arguments; got {describe(<object>args[0] if count else None)}. "
            "Write batch.add(kernel[grid, block], x, y), or batch.add(*template.bind(x, y))."
        )
    cdef Launcher launcher = <Launcher>args[0]
    args, count = args + 1, count - 1
    if needs_binding(launcher, count, keywords):
        by_position = bound(launcher, args, count, keywords)
        args, count = PySequence_Fast_ITEMS(by_position), len(by_position)
    if launcher.kernel is not None and launcher.kernel.convention is not None:
        values = expanded(launcher, args, count)
        args, count = PySequence_Fast_ITEMS(values), len(values)
    claim(batch)
    try:
        if not add_fast(batch, launcher, args, count):
            given = tuple([<object>args[index] for index in range(count)])
            batch.recording = add_to_recording(batch.recording, launcher, given)
    finally:
        batch.is_busy = False


@cython.final
cdef class Launches:
    """Several launches that a template has bound as one call, which takes no further arguments."""

    cdef list calls  # each is a launcher and then its arguments

    def __cinit__(self, list calls not None):
        self.calls = calls

    def __call__(self):
        batch = Batch()
        batch.add(self)
        batch.submit()

    def __reduce__(self):
        raise ArgumentError("A template's bound call cannot be copied or pickled. Bind it again.")


cdef object add_all(Batch batch, Launches launches):
    """Through a batch of their own, so that a refusal leaves the queue as it was."""
    cdef Batch apart = Batch()
    for call in launches.calls:
        apart.add(*call)
    claim(batch)
    try:
        if batch.recording is None:
            batch.recording = apart.recording
        elif apart.recording is not None:
            batch.recording.extend(apart.recording)
    finally:
        batch.is_busy = False


install_add(<PyTypeObject*>Batch, <void*>add)


cdef inline int claim(Batch batch) except -1:
    if batch.is_busy:
        raise ArgumentError(
            "Another thread, or the call that a signal interrupted, is using this Batch. Give each its own.")
    batch.is_busy = True
    return 0


cdef inline bint add_fast(Batch batch, Launcher launcher, PyObject** values, Py_ssize_t count) except -1:
    """Queues the usual launch, and declines any other untouched."""
    cdef PackedCall call
    cdef Use use
    cdef size_t start
    cdef Py_ssize_t index
    cdef Recording recording = batch.recording
    cdef ArrayArgument* argument
    if launcher.kernel is None or launcher.stream is not None:
        return False
    cdef LastFunction recent = launcher.kernel.recent
    if not is_usual(launcher, &recent, count):
        return False
    if recording is not None and <PyObject*>recording.sequence.device != recent.device:
        return False
    cdef Function function = <Function>recent.function
    call.readers, call.wants_fingerprints = readers, True
    try:
        if not pack_call(&call, recent.slots, values, recent.count, recent.device) or not call.has_arrays:
            return False
        if recording is None:
            recording = Recording(function.device)
        if is_replaced(function):  # a recording notices only later replacements
            return False
        if call.exchange != NULL and recording.exchange not in (NULL, call.exchange):
            return False
        start = recording.sequence.used
        recording.sequence.append(
            function, launcher.kernel.layout, launcher.kernel.name, &launcher.shape, call.pointers)
        for argument in call.arrays[:call.count]:
            if argument.address:
                use = Use(
                    argument.slot, start + argument.offset, argument.value, argument.array, argument.allocation,
                    argument.address, 0 if argument.allocation != NULL else argument.fingerprint, argument.written,
                    False, WHOLE, 0,
                )
                note_array(recording, use)
        for index in range(count if call.has_raw_maps else 0):
            recording.note_handles(start + recent.slots[index].offset, <object>values[index])
        if call.spill != NULL:  # a struct owns the slots of its fields
            recording.owners.append([<object>values[index] for index in range(count)])
        if call.exchange != NULL:
            recording.exchange, recording.framework = call.exchange, <Framework>call.framework
        batch.recording = recording
    finally:
        release_call(&call)
    return True


cdef inline int note_array(Recording recording, Use use) except -1:
    """Neighbouring launches tend to share arrays, which are then kept and checked again only once."""
    cdef size_t digest = (<size_t>use.value >> 4) * 0x9E3779B97F4A7C15ULL
    cdef unsigned* latest = &recording.latest_uses[digest >> (64 - USE_HASH_BITS)]
    cdef Use* earlier = &recording.uses[latest[0]] if latest[0] < recording.count else NULL
    use.is_repeat = (
        earlier != NULL and earlier.value == use.value and earlier.address == use.address
        and earlier.allocation == use.allocation and earlier.fingerprint == use.fingerprint
    )
    if use.is_repeat:
        earlier.written |= use.written
    else:
        latest[0] = recording.count
        recording.owners.append(<object>use.value)
        if use.allocation != NULL:
            recording.owners.append(<object>use.allocation)
    if recording.count == recording.capacity:
        recording.make_room()
    recording.uses[recording.count] = use
    recording.count += 1
    return 0
