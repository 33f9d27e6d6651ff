"""Code in the driver: a `Library` serves every device, and a `Function` is one kernel on one device."""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.pythread cimport PyThread_get_thread_ident

from ricci._core.device.device cimport Active
from ricci._core.device.disposal cimport defer, free_if_due
from ricci._core.device.flags cimport launch_flags
from ricci._core.device.handles cimport private_stream
from ricci._core.memory.allocation cimport borrow
from ricci._driver cimport (
    CUDA_ERROR_INVALID_VALUE,
    CUDA_ERROR_NOT_FOUND,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_SUCCESS,
    CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET,
    CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
    CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
    CU_FUNC_ATTRIBUTE_NUM_REGS,
    CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH,
    CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT,
    CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
    CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
    CU_JIT_ERROR_LOG_BUFFER,
    CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
    CU_STREAM_CAPTURE_MODE_RELAXED,
    CUdeviceptr,
    CUresult,
    abandoned,
    set_capture_mode,
)

from ricci.errors import ArgumentError

cdef uint64_t serials = 0
cdef UnloadListener unload_listener = NULL


cdef void set_unload_listener(UnloadListener listener) noexcept:
    global unload_listener
    unload_listener = listener


cdef uint64_t new_serial() noexcept:
    global serials
    serials += 1
    return serials << <int>SERIAL_SHIFT


@cython.final
@cython.no_gc
cdef class Loaded:
    """A `CUlibrary` that is unloaded when this object is dropped."""

    def __dealloc__(self):
        if self.handle != NULL and not abandoned():
            unload_listener(self.serial)
            with nogil:
                mode = set_capture_mode(&self.driver.api, CU_STREAM_CAPTURE_MODE_RELAXED)
                self.driver.api.cuLibraryUnload(self.handle)
                set_capture_mode(&self.driver.api, mode)


@cython.final
@cython.no_gc
cdef class Library:
    """Code in use. It stays loaded until the devices that ran it have been waited for."""

    def __cinit__(self, Driver driver not None, bytes image not None):
        self.usages = {}
        self.loaded = Loaded.__new__(Loaded)
        self.loaded.driver, self.loaded.serial = driver, new_serial()
        self.loaded.image = image

    def __dealloc__(self):
        if self.loaded is None or abandoned():
            return
        for device in self.usages:
            defer(device, self.loaded, len(self.loaded.image) + self.variable_bytes)

    def load(self, str any_kernel):
        """Loads and compiles the code, without a context."""
        cdef Loaded loaded = self.loaded
        cdef const char* image = loaded.image
        cdef CUlibrary handle = NULL
        cdef CUresult code
        loaded.options[0], loaded.values[0] = CU_JIT_ERROR_LOG_BUFFER, loaded.log
        loaded.options[1], loaded.values[1] = CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, <void*>(LOG_BYTES - 1)
        with nogil:
            mode = set_capture_mode(&loaded.driver.api, CU_STREAM_CAPTURE_MODE_RELAXED)
            code = loaded.driver.api.cuLibraryLoadData(&handle, image, loaded.options, loaded.values, 2, NULL, NULL, 0)
            set_capture_mode(&loaded.driver.api, mode)
        loaded.driver.check(code, "Loading code")
        loaded.handle = handle
        self.find(any_kernel)  # the first lookup is what compiles

    @property
    def log(self):
        return self.loaded.log.decode("utf-8", "replace")

    @property
    def devices(self):
        """The devices that this library has been used on."""
        return list(self.usages)

    cdef CUkernel find(self, str name) except? NULL:
        cdef CUkernel kernel = NULL
        cdef CUresult code
        encoded = name.encode("ascii", "replace")
        cdef const char* c_name = encoded
        with nogil:
            mode = set_capture_mode(&self.loaded.driver.api, CU_STREAM_CAPTURE_MODE_RELAXED)
            code = self.loaded.driver.api.cuLibraryGetKernel(&kernel, self.loaded.handle, c_name)
            set_capture_mode(&self.loaded.driver.api, mode)
        if code == CUDA_ERROR_NOT_FOUND:
            return NULL
        self.loaded.driver.check(code, "Compiling code")
        return kernel

    def function(self, Device device not None, str name, bint reads_variables, bint writes_variables):
        cdef CUfunction handle = NULL
        cdef CUresult code
        cdef CUkernel kernel = self.find(name)
        if kernel == NULL:
            raise ArgumentError(f"The code for {device} has no kernel {name}. Compile it for {device.target}.")
        usage = usage_on(self, device)
        for is_last_try in (False, True):
            with Active(device):
                with nogil:
                    code = device.api.cuKernelGetFunction(&handle, kernel)
            if code != CUDA_ERROR_OUT_OF_MEMORY or is_last_try:
                break
            device.empty_cache()
        device.check(code, f"Loading {name} on {device}")
        cdef Function function = Function(device, <size_t>handle, self)
        function.entry = name
        if reads_variables or writes_variables:
            function.variables, function.writes_variables = usage, writes_variables
        return function

    def variable(self, Device device not None, str name):
        """A new allocation for a `.global` or `.const` variable, or None. Its uses are ordered with the kernels'."""
        found = locate(self, device, name)
        return found and borrow(device, found[0], found[1], self, usage_on(self, device))

    def read_variable(self, Device device not None, str name):
        """The variable's address and contents, or None. This waits for nothing, and works during a capture."""
        found = locate(self, device, name)
        if found is None:
            return None
        contents = bytearray(found[1])
        copy_now(device, <size_t><char*>contents, found[0], found[1])
        return found[0], contents

    def write_variable(self, Device device not None, str name, bytearray contents not None):
        """Returns False if it has no variable of that name and size."""
        found = locate(self, device, name)
        if found is None or found[1] != len(contents):
            return False
        copy_now(device, found[0], <size_t><char*>contents, found[1], True)
        return True

    def set_successor(self, successor):
        """From now on, launches ask `successor(device, name)` for their function. None takes that back."""
        self.successor = successor
        launch_flags().replaced_libraries += 1

    @property
    def is_being_launched(self):
        """Whether a thread is about to queue a kernel that uses the variables."""
        return any([(<Usage>usage).calls for usage in self.usages.values()])

    @property
    def is_being_launched_here(self):
        """Whether all such calls are this thread's own, which a signal handler or a finalizer has then interrupted."""
        cdef uint64_t calls = sum([(<Usage>usage).calls for usage in self.usages.values()])
        return calls != 0 and self.callers == calls * <uint64_t>PyThread_get_thread_ident()

    def forget_other_threads(self):
        """For a forked child, in which their calls will never return."""
        if not self.is_being_launched_here:
            self.callers = 0
            for usage in self.usages.values():
                (<Usage>usage).calls = 0

    @property
    def is_captured(self):
        """Whether a graph of another library uses the variables."""
        return any([(<Usage>usage).graphs for usage in self.usages.values()])

    def parameter_sizes(self):
        """Each kernel's parameter sizes by name, from the driver; None before CUDA 12.4."""
        cdef Driver driver = self.loaded.driver
        cdef unsigned count = 0
        cdef const char* name = NULL
        if "cuKernelGetParamInfo" in driver.missing:
            return None
        doing = "Listing kernels"
        driver.check(driver.api.cuLibraryGetKernelCount(&count, self.loaded.handle), doing)
        cdef CUkernel* kernels = <CUkernel*>PyMem_Calloc(count + 1, sizeof(CUkernel))
        if kernels == NULL:
            raise MemoryError
        mode = set_capture_mode(&driver.api, CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            if count:
                driver.check(driver.api.cuLibraryEnumerateKernels(kernels, count, self.loaded.handle), doing)
            found = {}
            for index in range(count):
                driver.check(driver.api.cuKernelGetName(&name, kernels[index]), doing)
                found[name.decode("ascii", "replace")] = sizes_of(driver, kernels[index], NULL)
            return found
        finally:
            set_capture_mode(&driver.api, mode)
            PyMem_Free(kernels)


cdef Usage usage_on(Library library, Device device):
    if device not in library.usages:
        free_if_due(device)  # loading waits for the device in any case
    return library.usages.setdefault(device, Usage.__new__(Usage))


cdef tuple locate(Library library, Device device, str name):
    """The address and the size of a variable, or None."""
    cdef CUdeviceptr address = 0
    cdef size_t nbytes = 0
    cdef CUresult code
    encoded = name.encode("ascii", "replace")
    cdef const char* c_name = encoded
    usage_on(library, device)
    with Active(device):
        with nogil:
            code = device.api.cuLibraryGetGlobal(&address, &nbytes, library.loaded.handle, c_name)
    if code == CUDA_ERROR_NOT_FOUND:
        return None
    device.check(code, f"Finding {name}")
    return address, nbytes


cdef int copy_now(Device device, size_t target, size_t source, size_t nbytes, bint to_device=False) except -1:
    cdef CUresult code
    stream = private_stream(device)
    with Active(device):
        with nogil:
            if to_device:
                code = device.api.cuMemcpyHtoDAsync(target, <void*>source, nbytes, stream.handle)
            else:
                code = device.api.cuMemcpyDtoHAsync(<void*>target, source, nbytes, stream.handle)
    device.check(code, "Copying a variable")
    return stream.synchronize()


cdef list sizes_of(Driver driver, CUkernel kernel, CUfunction function):
    cdef size_t offset = 0, size = 0
    cdef list sizes = []
    while True:
        if kernel != NULL:
            code = driver.api.cuKernelGetParamInfo(kernel, len(sizes), &offset, &size)
        else:
            code = driver.api.cuFuncGetParamInfo(function, len(sizes), &offset, &size)
        if code == CUDA_ERROR_INVALID_VALUE:
            return sizes
        driver.check(code, "Reading a kernel's parameters")
        sizes.append(size)


@cython.final
cdef class Function:
    """A `CUfunction` with the limits that launches are checked against."""

    def __cinit__(self, Device device not None, size_t handle, Library library, Subgraph subgraph=None):
        self.device = device
        if subgraph is not None:
            self.subgraph, self.key = subgraph, <size_t>subgraph.graph ^ new_serial()
            return
        self.handle = <CUfunction>handle
        self.library, self.key = library, handle ^ (new_serial() if library is None else library.loaded.serial)
        with Active(device):
            self.max_threads = self.read(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
            self.registers = self.read(CU_FUNC_ATTRIBUTE_NUM_REGS)
            self.static_shared = self.read(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
            self.local_bytes = self.read(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)
            if device.attribute("cluster_launch"):
                self.cluster[0] = self.read(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH)
                self.cluster[1] = max(self.read(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT), 1)
                self.cluster[2] = max(self.read(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH), 1)
                self.clustered = self.cluster[0] or self.read(CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET)

    @property
    def name(self):
        """None before CUDA 12.3."""
        cdef const char* name = NULL
        if self.device.api.cuFuncGetName(&name, self.handle) != CUDA_SUCCESS or name == NULL:
            return None
        return name.decode("ascii", "replace")

    def parameter_sizes(self):
        """None before CUDA 12.4."""
        if "cuFuncGetParamInfo" in self.device.driver.missing:
            return None
        with Active(self.device):
            return sizes_of(self.device.driver, NULL, self.handle)

    cdef int read(self, CUfunction_attribute attribute) except -1:
        cdef int value = 0
        with nogil:
            code = self.device.api.cuFuncGetAttribute(&value, attribute, self.handle)
        self.device.check(code, "Querying a kernel")
        return max(value, 0)

    cdef int allow_shared(self, unsigned nbytes, str name) except -1:
        """Opts into `nbytes` of dynamic shared memory."""
        if nbytes <= self.shared_allowed:
            return 0
        cdef Device device = self.device
        cdef int usual = max(device.attribute("max_shared_memory_per_block") - self.static_shared, 0)
        cdef int most = max(device.attribute("max_shared_memory_per_block_optin") - self.static_shared, usual)
        if nbytes > <unsigned>most:
            raise ArgumentError(
                f"{name}: shared={nbytes:,} is too much. Beside its {self.static_shared:,} static bytes, "
                f"{device} leaves a block {most:,}. Ask for that or less."
            )
        if nbytes > <unsigned>usual:
            # Always the maximum, so that two users of one function cannot lower each other's limit.
            with Active(device):
                with nogil:
                    code = device.api.cuFuncSetAttribute(
                        self.handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
            device.check(code, f"Raising the shared memory limit of {name}")
        self.shared_allowed = most if nbytes > <unsigned>usual else usual
        return 0

    cdef int resident_blocks(self, unsigned threads, unsigned shared) except -1:
        cdef int blocks = 0
        with Active(self.device):
            with nogil:
                code = self.device.api.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    &blocks, self.handle, threads, shared)
        self.device.check(code, "Computing occupancy")
        return blocks
