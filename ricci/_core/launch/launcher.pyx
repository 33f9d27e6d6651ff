"""The path from a Python call to `cuLaunchKernel`."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from libc.limits cimport INT_MAX, LLONG_MAX
from libc.stdint cimport uint64_t

from ricci._base.threads cimport FREE_THREADED, hold_core_lock, skip_core_lock
from ricci._core.device.device cimport Activation, Device, activate, current, deactivate
from ricci._core.device.flags cimport LaunchFlags, launch_flags
from ricci._core.device.frameworks cimport Framework
from ricci._core.device.handles cimport default_stream, known_stream
from ricci._core.device.recorder cimport current_recorder, current_tracer
from ricci._core.device.stream cimport chosen_stream, read_stream
from ricci._core.device.timeline cimport StreamHandle, Timeline, advance
from ricci._core.device.usage cimport Usage, note_use
from ricci._core.launch.convention cimport Convention
from ricci._core.launch.executable cimport can_use_graph, replayer
from ricci._core.launch.fast_path cimport FAST_PARAMETERS, ArrayArgument, PackedCall, pack_call, release_call
from ricci._core.launch.integers cimport int_value, is_int
from ricci._core.launch.keywords cimport bind
from ricci._core.launch.library cimport Function, count_call, is_replaced
from ricci._core.launch.packing cimport Layout, pack_arguments, frozen_values
from ricci._core.launch.sequence cimport call_driver, gather_parameters
from ricci._core.launch.shape cimport (
    BlockRule,
    Shape,
    check_grid_divides,
    check_on_device,
    cover,
    default_block,
    read_block,
    read_cluster,
    read_count,
    read_flag,
    read_grid,
    volume,
)
from ricci._core.launch.side_stream cimport launch_on_side_stream
from ricci._core.launch.vectorcall cimport PyVectorcall_NARGS, enable_vectorcall
from ricci._core.memory.one_stream cimport OneStream, note_allocation
from ricci._core.memory.operands cimport (
    Operands,
    add_variables,
    drop_operands,
    lend_operands,
    operands_device,
    refuse_immutable,
    start_operands,
)
from ricci._core.memory.ordering cimport KERNEL, Work, begin_work
from ricci._core.memory.views cimport Readers, all_readers, readers_of_thread
from ricci._driver cimport CUDA_SUCCESS, CUresult, CUstream

from ricci._base import remedies
from ricci._base.lazy import imported
from ricci._core.launch import refusals, unrepeatable
from ricci.errors import ArgumentError


cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object sequence)


cdef extern from *:
    """
    #define ricci_load_unlocked(kernel) RICCI_LOAD(kernel, unlocked)
    #define ricci_store_unlocked(kernel, value) RICCI_STORE(kernel, unlocked, value)
    """
    Function load_unlocked "ricci_load_unlocked"(KernelBase kernel)
    int store_unlocked "ricci_store_unlocked"(KernelBase kernel, Function function) except -1


cdef enum:
    STACK_WORDS = 512
    STACK_PARAMETERS = 128
    LAUNCHES_PER_SIGNAL_CHECK = 16

cdef LaunchFlags* flags = launch_flags()
cdef Readers* readers = all_readers()
cdef object ZERO = 0


cdef class KernelBase:
    """The launching half of `Kernel`. A subclass supplies `_load(device)`, which returns a `Function`."""

    def __cinit__(
        self, name=None, params=None, layout=None, required_block=None, max_threads=None, convention=None, *rest
    ):
        if not isinstance(layout, Layout):
            raise ArgumentError("A Kernel cannot be made directly. Use ricci.load(source)[name].")
        self.name, self.params, self.layout = name, params, layout
        self.convention = <Convention?>convention if convention is not None else None
        self.functions = []
        for axis, extent in enumerate(required_block or ()):
            self.rule.required[axis] = min(extent, 1024)
        self.rule.max_threads = min(max_threads or 0, 1024)

    def __getitem__(self, shape):
        """`kernel[grid, block]`, or `kernel[grid]` if the kernel fixes its block."""
        skip_core_lock()
        if type(shape) is not tuple:
            return new_launcher(self, shape, None)
        cdef tuple entries = <tuple>shape
        if len(entries) == 2 and self.convention is None:
            return new_launcher(self, entries[0], entries[1])
        if len(entries) == 1:
            return new_launcher(self, entries[0], None)
        if self.convention is not None:
            raise ArgumentError(
                f"{self.name} fixes its own block, so [...] takes only a grid; got {len(entries)} entries. "
                "Write kernel[grid], or kernel[(x, y),] for a grid of two axes."
            )
        raise ArgumentError(
            f"{self.name}[...] takes a grid and a block; got {len(entries)} entries. Write a grid of three axes "
            "as a tuple, and use configure() for shared memory and streams."
        )

    def over(
        self, n, block=None, *, shared=0, stream=None, cluster=None, cooperative=False, pdl=False, replay=False
    ):
        """A launcher with enough blocks for `n` threads. The grid is rounded up, so the kernel must check its index.

        Parameters
        ----------
        n : int or 1 to 3 ints
            Threads in all, for a grid along x. Or threads along x, y and z.
        block : int or 1 to 3 ints
            By default the kernel's `.reqntid`, or else 256 threads or its `.maxntid` if that is less. For two axes they
            are 32 by 8, and for three 32 by 4 by 2.
        shared, stream, cluster, cooperative, pdl, replay
            As for `configure`. The grid is rounded up to whole clusters.
        """
        skip_core_lock()
        if self.convention is not None:
            raise ArgumentError(
                f"{self.name} works on tiles, so a count of threads does not give its grid. "
                "Write kernel[(n + tile - 1) // tile]."
            )
        if block is None and not self.rule.required[0]:
            block = default_block(n, &self.rule)
        cdef Launcher launcher = new_launcher(self, 0, block)
        if cluster is not None:
            read_cluster(cluster, &launcher.shape, self.name)
        cover(n, &launcher.shape, self.name)
        return with_options(launcher, shared, stream, cooperative, pdl, replay)

    def configure(
        self, grid, block=None, *, shared=0, stream=None, cluster=None, cooperative=False, pdl=False, replay=False
    ):
        """A launcher with every option.

        Parameters
        ----------
        grid, block : int or 1 to 3 ints
            The grid counts blocks, also with clusters, unless the kernel has `.blocksareclusters`.
        shared : int
            Bytes of dynamic shared memory. More than 48 KiB is opted into for you.
        stream : Stream, a torch or CuPy stream, or a handle
            By default the stream is looked up at each launch.
        cluster : int or 1 to 3 ints
            Blocks in each cluster.
        cooperative : bool
            Makes all blocks resident together, for grid-wide barriers.
        pdl : bool
            Lets the kernel start before the previous one ends (programmatic dependent launch).
        replay : bool
            Launches through a cached graph, which costs the host less and the GPU a little more.
        """
        skip_core_lock()
        cdef Launcher launcher = new_launcher(self, grid, block)
        if self.convention is not None and cluster is not None:
            raise ArgumentError(f"{self.name} has its clusters compiled in. Leave cluster= out.")
        if cluster is not None:
            read_cluster(cluster, &launcher.shape, self.name)
            check_grid_divides(&launcher.shape, launcher.shape.cluster, self.name)
        return with_options(launcher, shared, stream, cooperative, pdl, replay)

    def occupancy(self, block, shared=0):
        """How many blocks of this size one SM of the current device holds at a time.

        Parameters
        ----------
        block : int or 1 to 3 ints
            Threads in each block.
        shared : int
            Bytes of dynamic shared memory for each block.
        """
        cdef Launcher launcher = self.configure(1, block, shared=shared)
        cdef Function function = function_on(self, current())
        function.allow_shared(launcher.shape.shared, self.name)
        return function.resident_blocks(volume(launcher.shape.block), launcher.shape.shared)

    def _keep_out_of_graphs(self, str reason):
        unrepeatable.add(self.layout, reason)

    def _function(self):
        return function_on(self, current())

    def _unload(self):
        forget_recent(self)
        self.functions = []

    def __copy__(self):
        return self  # nothing about it can change, and a copy must share the module's variables

    def __deepcopy__(self, memo):
        return self


cdef inline Launcher with_options(
    Launcher launcher, object shared, object stream, object cooperative, object pdl, object replay
):
    """A convention has set what its kernel needs, and options only add to that."""
    cdef str name = launcher.kernel.name
    if shared is not ZERO:
        launcher.shape.shared = max(launcher.shape.shared, read_count(shared, INT_MAX, "shared", name))
    if cooperative is not False or pdl is not False or replay is not False:
        launcher.shape.cooperative |= read_flag(cooperative, "cooperative", name)
        launcher.shape.pdl |= read_flag(pdl, "pdl", name)
        launcher.replays = read_flag(replay, "replay", name) and not launcher.shape.pdl  # no node carries pdl
    if stream is not None:
        launcher.stream = read_stream(stream)
    return launcher


cdef inline Function function_on(KernelBase kernel, Device device):
    if device.slot < len(kernel.functions) and kernel.functions[device.slot] is not None:
        if not is_replaced(<Function>kernel.functions[device.slot]):
            return <Function>kernel.functions[device.slot]
    cdef Function function = kernel._load(device)
    kernel.functions += [None] * (device.slot + 1 - len(kernel.functions))
    forget_recent(kernel)
    kernel.functions[device.slot] = function
    return function


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Launcher:
    """A kernel with its launch shape. Calling it checks the arguments, packs them and launches.

    Get one from `kernel[grid, block]`, `kernel.configure` or `kernel.over`. Keeping it saves a little at each launch.

    Attributes
    ----------
    kernel : Kernel
    grid, block : tuple of 3 ints
    """

    def __init__(self, *args, **kwargs):
        raise ArgumentError("A Launcher cannot be made directly. Use kernel[grid, block].")

    def __call__(self, *args, **keywords):
        cdef tuple values = by_position(self, args, keywords)  # compiled callers come this way, not by vectorcall
        if self.kernel is None or self.kernel.convention is not None:
            launch_arguments(self, values, 1)
        else:
            call_launcher(self, PySequence_Fast_ITEMS(values), len(values), NULL)

    def repeat(self, count, /, *args, **keywords):
        """Packs the arguments once and launches `count` times. Ctrl-C interrupts it.

        Parameters
        ----------
        count : int
            The number of launches, 0 or more.
        *args, **keywords
            The kernel's arguments, which are the same for every launch.
        """
        times = read_count(count, LLONG_MAX - 1, "the count", "repeat")
        launch_arguments(self, by_position(self, args, keywords), times)

    def explain(self, /, *args, **keywords):
        """Checks a call, and says what it would send, on which stream and by which path. It launches nothing.

        Parameters
        ----------
        *args, **keywords
            The kernel's arguments.

        Returns
        -------
        Explanation
            Print it, or read its attributes.
        """
        return imported("ricci._core.launch.explaining").explain(self, by_position(self, args, keywords))

    @property
    def grid(self):
        return tuple(self.shape.grid)

    @property
    def block(self):
        return tuple(self.shape.block)

    def __copy__(self):
        return self

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        raise ArgumentError("A Launcher cannot be pickled. Send the kernel, and configure it there.")

    def __repr__(self):
        options = f", shared={self.shape.shared}" if self.shape.shared else ""
        options += f", cluster={tuple(self.shape.cluster)}" if self.shape.cluster[0] else ""
        switches = {"cooperative": self.shape.cooperative, "pdl": self.shape.pdl, "replay": self.replays}
        options += "".join([f", {name}" for name, is_set in switches.items() if is_set])
        return f"<ricci.Launcher {getattr(self.kernel, 'name', None)}: grid={self.grid}, block={self.block}{options}>"


cdef inline Launcher new_launcher(KernelBase kernel, object grid, object block):
    cdef Launcher launcher = Launcher.__new__(Launcher)
    launcher.vectorcall = <void*>call_free_threaded if FREE_THREADED else <void*>call_launcher
    launcher.kernel = kernel
    if not read_plain_shape(<PyObject*>grid, <PyObject*>block, &kernel.rule, &launcher.shape):
        read_grid(grid, &launcher.shape, kernel.name)
        read_block(block, &kernel.rule, &launcher.shape, kernel.name)
        if kernel.convention is not None:  # such a kernel fixes its block, so its shape is never plain
            kernel.convention.fit(&launcher.shape)
            launcher.vectorcall = <void*>call_by_convention
    return launcher


cdef inline bint read_plain_shape(PyObject* grid, PyObject* block, BlockRule* rule, Shape* shape) noexcept:
    """Accepts two valid ints at once."""
    cdef int overflow
    if not is_int(grid) or not is_int(block) or rule.required[0]:
        return False
    cdef long long blocks = int_value(grid, &overflow), threads = int_value(block, &overflow)
    shape.grid[0], shape.grid[1], shape.grid[2] = blocks, 1, 1
    shape.block[0], shape.block[1], shape.block[2] = threads, 1, 1
    return 0 <= blocks <= INT_MAX and 1 <= threads <= (rule.max_threads or 1024)


cdef object call_launcher(Launcher launcher, PyObject** args, size_t flagged_count, PyObject* keywords):
    cdef Py_ssize_t count = PyVectorcall_NARGS(flagged_count)
    if keywords != NULL or not launch_fast(launcher, args, count):
        call_otherwise(launcher, args, count, keywords)


cdef object call_free_threaded(Launcher launcher, PyObject** args, size_t flagged_count, PyObject* keywords):
    cdef Py_ssize_t count = PyVectorcall_NARGS(flagged_count)
    cdef Function function = load_unlocked(launcher.kernel) if keywords == NULL and not launcher.replays else None
    if function is not None and launch_unlocked(launcher, function, args, count):
        return
    hold_core_lock()
    if function is None:
        return call_launcher(launcher, args, count, keywords)
    return call_otherwise(launcher, args, count, keywords)


cdef object call_otherwise(Launcher launcher, PyObject** args, Py_ssize_t count, PyObject* keywords):
    if not needs_binding(launcher, count, keywords):
        return launch(launcher, args, count, 1)
    cdef tuple values = bound(launcher, args, count, keywords)
    return call_launcher(launcher, PySequence_Fast_ITEMS(values), len(values), NULL)


cdef object call_by_convention(Launcher launcher, PyObject** args, size_t flagged_count, PyObject* keywords):
    hold_core_lock()
    if keywords != NULL and len(<tuple>keywords):
        raise refusals.by_position(launcher.kernel.name)
    cdef list values = expanded(launcher, args, PyVectorcall_NARGS(flagged_count))
    return call_launcher(launcher, PySequence_Fast_ITEMS(values), len(values), NULL)


cdef tuple bound(Launcher launcher, PyObject** args, Py_ssize_t count, PyObject* keywords):
    """The arguments of a vectorcall that `needs_binding`, all by position."""
    cdef KernelBase kernel = launcher.kernel
    if kernel.convention is not None:
        raise refusals.by_position(kernel.name)
    return bind(kernel.layout, kernel.name, args, count, () if keywords == NULL else <tuple>keywords)


cdef tuple by_position(Launcher launcher, tuple args, dict keywords):
    cdef tuple names = tuple(keywords)
    if not needs_binding(launcher, len(args), <PyObject*>names):
        return args
    cdef tuple values = (*args, *keywords.values())
    return bound(launcher, PySequence_Fast_ITEMS(values), len(args), <PyObject*>names)


cdef int launch_arguments(Launcher launcher, object args, long long times) except -1:
    if launcher.kernel is not None and launcher.kernel.convention is not None:
        args = expanded(launcher, PySequence_Fast_ITEMS(args), len(args))
    return launch(launcher, PySequence_Fast_ITEMS(args), len(args), times)


cdef inline bint launch_fast(Launcher launcher, PyObject** args, Py_ssize_t count) except -1:
    """Launches in the usual case, and returns False, with nothing done, in any other."""
    cdef PackedCall call
    cdef OneStream stream
    cdef LastFunction recent = launcher.kernel.recent
    if not is_usual(launcher, &recent, count):
        return False
    cdef Function function = <Function>recent.function  # another thread may close its module
    call.readers, call.wants_fingerprints = readers, False
    try:
        if not pack_call(&call, recent.slots, args, count, recent.device):
            return False
        if is_on_one_stream(launcher, &recent, &call, &stream, flags):
            return submit_fast(launcher, function, &recent, &call, &stream)
        return recent.variables == NULL and not launcher.replays and launch_on_side_stream(
            &call, function.device, launcher.stream, recent.handle, &launcher.shape, launcher.kernel.name)
    finally:
        release_call(&call)


cdef inline bint launch_unlocked(Launcher launcher, Function function, PyObject** args, Py_ssize_t count) except -1:
    """`launch_fast` without the core lock. It owns the function and the stream, which other threads may close."""
    cdef PackedCall call
    cdef OneStream stream
    cdef LastFunction recent = describe(launcher.kernel, function)
    cdef StreamHandle owner = None
    if not is_usual(launcher, &recent, count):
        return False
    call.readers, call.wants_fingerprints = readers_of_thread(), False
    try:
        if not pack_call(&call, recent.slots, args, count, recent.device):
            return False
        if not is_on_one_stream(launcher, &recent, &call, &stream, flags):
            return False
        if stream.handle != NULL and (stream.timeline != NULL or launcher.stream is not None or flags.stream_blocks):
            owner = known_stream(<Device>recent.device, stream.handle)
            if owner is None or stream.timeline not in (NULL, <PyObject*>owner.timeline):
                return False
        return submit_fast(launcher, function, &recent, &call, &stream)
    finally:
        release_call(&call)


cdef inline bint submit_fast(
    Launcher launcher, Function function, LastFunction* recent, PackedCall* call, OneStream* stream
) except -1:
    cdef CUresult code = CUDA_SUCCESS
    cdef ArrayArgument* argument
    cdef uint64_t tick = 0
    cdef Timeline timeline = <Timeline>stream.timeline if stream.timeline != NULL else None
    if recent.variables != NULL:
        count_call(function, 1)
    try:
        if not launcher.replays:
            with nogil:
                code = call_driver(recent.api, recent.handle, &launcher.shape, stream.handle, call.pointers, 1)
        elif not replay(launcher, function, stream.handle, call.pointers, 1):
            return False
    finally:
        if recent.variables != NULL:
            count_call(function, -1)
    if code != CUDA_SUCCESS:
        raise function.device.driver.error(code, f"Launching {launcher.kernel.name}")
    if timeline is not None:  # there is no timeline when all the arrays are tensors
        tick = advance(timeline, flags)
    if recent.variables != NULL:
        note_use(<Usage>recent.variables, timeline, tick, function.writes_variables)
    for argument in call.arrays[:call.count]:
        if argument.allocation != NULL:
            note_allocation(argument.allocation, timeline, tick, argument.written)
        elif argument.written:
            (<Framework>call.framework).mark_written(<object>argument.array)
    return True


cdef bint replay(Launcher launcher, Function function, CUstream stream, void** pointers, long long times) except -1:
    """Launches through the stream's graph of one node. Returns False, with nothing done, if that cannot be."""
    cdef KernelBase kernel = launcher.kernel
    cdef Executable graph = launcher.replayer
    if graph is None or graph.handle == NULL or graph.stream != stream or graph.current.nodes.key != function.key:
        graph = launcher.replayer = replayer(function, kernel.layout, kernel.name, &launcher.shape, stream, pointers)
    if graph is None or graph.busy or graph.handle == NULL:
        return False
    graph.wanted.nodes.shape = launcher.shape
    gather_parameters(kernel.layout, pointers, graph.wanted.arena)
    return graph.launch(graph.wanted, stream, times, kernel.name)


cdef int check_count(Launcher launcher, Py_ssize_t count) except -1:
    if launcher.kernel is None:
        raise ArgumentError("This Launcher has no kernel. Use kernel[grid, block].")
    if count != launcher.kernel.layout.count:
        raise refusals.wrong_count(launcher.kernel.name, launcher.kernel.params, count)
    return 0


cdef Function prepare(Launcher launcher, Device device):
    """The kernel's function on `device`, with the shape checked against it."""
    cdef Function function = function_on(launcher.kernel, device)
    if launcher.kernel.layout.count <= FAST_PARAMETERS and not (device.driver.wants_extents or flags.waits_for_each):
        remember(launcher.kernel, function)
    if launcher.checked_for != function.key:
        check_on_device(&launcher.shape, function, launcher.kernel.name)
        launcher.checked_for = function.key
    return function


cdef inline int remember(KernelBase kernel, Function function) except -1:
    cdef Device device = function.device
    if FREE_THREADED:
        default_stream(device)  # so that it, and the device's state, never change under a launch that takes no lock
    if device.slot < len(kernel.functions) and kernel.functions[device.slot] is function and not is_replaced(function):
        kernel.recent = describe(kernel, function)
        if FREE_THREADED:
            store_unlocked(kernel, function if function.variables is None else None)
    return 0


cdef inline int forget_recent(KernelBase kernel) except -1:
    if FREE_THREADED:
        store_unlocked(kernel, None)
    kernel.recent.function = NULL
    return 0


cdef inline LastFunction describe(KernelBase kernel, Function function) noexcept:
    cdef PyObject* variables = <PyObject*>function.variables if function.variables is not None else NULL
    return LastFunction(
        <PyObject*>function, <PyObject*>function.device, function.handle, function.key, variables, function.device.api,
        kernel.layout.slots, kernel.layout.count,
    )


cdef int launch(Launcher launcher, PyObject** args, Py_ssize_t count, long long times) except -1:
    cdef uint64_t[STACK_WORDS] stack_buffer
    cdef void* stack_pointers[STACK_PARAMETERS]
    cdef char* buffer = <char*>stack_buffer
    cdef void** pointers = stack_pointers
    cdef Operands operands
    cdef KernelBase kernel = launcher.kernel
    cdef Shape* shape = &launcher.shape
    check_count(launcher, count)
    if flags.recorders and current_recorder() is not None:
        return record(launcher, tuple([<object>args[index] for index in range(count)]), times)
    if count > STACK_PARAMETERS or kernel.layout.nbytes > 8 * STACK_WORDS:
        pointers = <void**>PyMem_Malloc(count * sizeof(void*) + kernel.layout.nbytes)
        if pointers == NULL:
            raise MemoryError
        buffer = <char*>(pointers + count)
    start_operands(&operands, launcher.stream)
    try:
        pack_arguments(kernel.layout, args, buffer, pointers, &operands)
        if times and shape.grid[0] and shape.grid[1] and shape.grid[2]:
            if flags.sanitizers and not operands_device(&operands).driver.wants_extents:  # to be rehearsed
                return record(launcher, tuple([<object>args[index] for index in range(count)]), times)
            submit(launcher, pointers, &operands, times)
    finally:
        drop_operands(&operands)
        if pointers != stack_pointers:
            PyMem_Free(pointers)
    return 0


cdef int record(Launcher launcher, tuple args, long long times) except -1:
    tracer = current_tracer()
    args, numbers = (args, None) if tracer is None else tracer.unwrap(args)
    cdef Recording recording = add_to_recording(None, launcher, args)
    for _ in range(times if recording is not None else 0):
        if tracer is None:
            recording.run(recording.stream, None, True)
        else:
            tracer.add(recording, recording.stream, numbers)
    return 0


cdef Recording add_to_recording(Recording recording, Launcher launcher, tuple args):
    """Checks a launch and appends it, to a new recording in place of None. On an error, the recording is as it was."""
    cdef Operands operands
    cdef Device device
    check_count(launcher, len(args))
    cdef Layout layout = launcher.kernel.layout
    args = frozen_values(layout, args, launcher.stream)
    cdef void** pointers = <void**>PyMem_Malloc(layout.count * sizeof(void*) + layout.nbytes + 1)
    if pointers == NULL:
        raise MemoryError
    start_operands(&operands, launcher.stream)
    try:
        pack_arguments(layout, PySequence_Fast_ITEMS(args), <char*>(pointers + layout.count), pointers, &operands)
        if not (launcher.shape.grid[0] and launcher.shape.grid[1] and launcher.shape.grid[2]):
            return recording
        device = operands_device(&operands)
        recording = Recording(device) if recording is None else recording
        if device is not recording.sequence.device:
            raise ArgumentError(
                f"{launcher.kernel.name} would run on {device}, but this batch is on {recording.sequence.device}. "
                "Use one batch for each device, and add a launch without arrays inside `with device:`."
            )
        refuse_immutable(&operands)
        function = prepare(launcher, device)
        stream = recording.stream_with(launcher.stream)
        if launcher.stream is not None:
            chosen_stream(stream, device)
        recording.append(function, layout, launcher.kernel.name, &launcher.shape, pointers, args)
        recording.stream = stream
        return recording
    finally:
        drop_operands(&operands)
        PyMem_Free(pointers)


cdef inline int submit(Launcher launcher, void** pointers, Operands* operands, long long times) except -1:
    cdef Device device = operands_device(operands)
    cdef Function function = prepare(launcher, device)
    cdef Work work
    while is_replaced(function):  # another thread has instantiated a template meanwhile
        function = prepare(launcher, device)
    if function.variables is not None:
        count_call(function, 1)
    try:
        if function.variables is not None:
            add_variables(operands, function.variables, function, function.writes_variables)
        work = begin_work(operands, device, KERNEL)
        try:
            if work.capture is not None:
                unrepeatable.refuse([launcher.kernel.layout])
                work.capture.keep(function)
            if device.driver.wants_extents:
                loans = device.driver.loans
                try:
                    lend_operands(operands, device)
                    queue_launches(launcher, function, work.stream, pointers, times)
                finally:
                    device.driver.loans = loans
            else:
                queue_launches(launcher, function, work.stream, pointers, times)
        finally:
            work.finish()
    finally:
        if function.variables is not None:
            count_call(function, -1)
    if flags.waits_for_each and work.capture is None:
        with work.stream.active():
            with nogil:
                code = device.api.cuStreamSynchronize(work.stream.handle)
        if code != CUDA_SUCCESS:
            raise device.driver.error(code, f"Running {launcher.kernel.name}", remedies.after_waiting(code))
    return 0


cdef int queue_launches(
    Launcher launcher, Function function, StreamHandle stream, void** pointers, long long times
) except -1:
    cdef Device device = function.device
    cdef CUresult code
    cdef Activation before
    cdef long long burst
    cdef bint replays = launcher.replays and can_use_graph(stream)
    while True:
        burst = min(times, <long long>LAUNCHES_PER_SIGNAL_CHECK)
        activate(stream.device, stream.green_context, &before)
        try:
            if not (replays and replay(launcher, function, stream.handle, pointers, burst)):
                with nogil:
                    code = call_driver(device.api, function.handle, &launcher.shape, stream.handle, pointers, burst)
                if code != CUDA_SUCCESS:
                    raise device.driver.error(code, f"Launching {launcher.kernel.name}")
        finally:
            deactivate(stream.device, &before)
        times -= burst
        if not times:
            return 0
        PyErr_CheckSignals()

cdef Launcher specimen = Launcher.__new__(Launcher)
enable_vectorcall(specimen, &specimen.vectorcall)
