"""Devices, their primary contexts, and which one is current."""

import warnings

cimport cython
from libc.stdlib cimport getenv
from libc.string cimport strcmp

from ricci._base.threads cimport make_immortal
from ricci._core.device.context_stack cimport new_context_stack
from ricci._core.device.flags cimport launch_flags
from ricci._driver cimport (
    CUDA_ERROR_NO_DEVICE,
    CUDA_SUCCESS,
    CU_STREAM_CAPTURE_MODE_RELAXED,
    CUdevice_attribute,
    CUkernel,
    CUlibrary,
    set_capture_mode,
)

from ricci._base import remedies, settings
from ricci._base.lazy import imported
from ricci._base.locks import Lock
from ricci._base.values import as_integer
from ricci._base.wording import callers_level, counted, describe, suggestion
from ricci._core.device.attributes import DEVICE_ATTRIBUTES
from ricci.errors import ArgumentError, CudaError
from ricci.ptx import isa

cdef ContextStack blocks = new_context_stack("ricci.device", &launch_flags().device_blocks)
cdef Cleaner synchronizer = NULL, cache_emptier = NULL
cdef object discovery = Lock()
cdef Driver cuda = None
cdef bint looked = False
cdef list gpus = None
cdef dict reference_devices = {}  # by target
cdef str reference_module = None
cdef bint warned = False
cdef Py_ssize_t next_slot = 0
cdef bytes DEVICE_VARIABLE = settings.DEVICE.encode()
cdef bytes setting_text = b""
cdef str setting = ""
cdef object FROM_DISCOVERY = object()


@cython.final
@cython.no_gc_clear  # the finalizers of its streams and memory use it, at exit too
cdef class Device:
    """A GPU, or the reference device. Get one from `ricci.device()`; `with device:` makes it current.

    Attributes
    ----------
    index : int
        Among the GPUs that this process can see.
    name : str
    compute_capability : tuple of int
        Such as `(9, 0)`.
    sm_count : int
        The number of streaming multiprocessors.
    total_memory : int
        In bytes.
    is_reference : bool
        Whether it is the reference device, which runs kernels on the CPU.
    """

    def __cinit__(self, token=None, Driver driver=None, int index=0, bint is_reference=False):
        global next_slot
        cdef char[256] name
        if token is not FROM_DISCOVERY:
            raise ArgumentError("A Device cannot be made directly. Use ricci.device(index).")
        self.driver = driver
        self.api = &driver.api
        self.index = index
        self.is_reference = is_reference
        self.slot = next_slot
        next_slot += 1
        doing = f"Querying GPU {index}"
        self.check(self.api.cuDeviceGet(&self.handle, index), doing)
        self.check(self.api.cuDeviceGetName(name, sizeof(name), self.handle), doing)
        self.check(self.api.cuDeviceTotalMem(&self.total_memory, self.handle), doing)
        self.name = name.decode("utf-8", "replace")
        self.compute_capability = (
            self.attribute("compute_capability_major"),
            self.attribute("compute_capability_minor"),
        )
        self.sm_count = self.attribute("multiprocessor_count")
        self.has_pool = self.attribute("memory_pools_supported")
        self.has_tensor_maps = self.compute_capability >= (9, 0)

    @property
    def target(self):
        """The PTX target, such as `sm_90`."""
        return isa.target_name(self.compute_capability)

    @property
    def _driver(self):
        return self.driver

    @property
    def _has_context(self):
        """Whether anything in this process has started to use the GPU."""
        cdef unsigned flags = 0
        cdef int active = 0
        self.check(self.api.cuDevicePrimaryCtxGetState(self.handle, &flags, &active), f"Looking at {self}")
        return active != 0

    def attribute(self, name):
        """The value of a `CUdevice_attribute`, as an integer.

        Parameters
        ----------
        name : str
            Such as `"warp_size"`. Case and the prefix `CU_DEVICE_ATTRIBUTE_` do not matter.
        """
        cdef int value = 0
        key = name.lower().removeprefix("cu_device_attribute_") if isinstance(name, str) else ""
        if key not in DEVICE_ATTRIBUTES:
            hint = suggestion(key, DEVICE_ATTRIBUTES) or " Use a CUdevice_attribute name, such as 'warp_size'."
            raise ArgumentError(f"{describe(name)} names no device attribute.{hint}")
        self.check(
            self.api.cuDeviceGetAttribute(&value, <CUdevice_attribute>DEVICE_ATTRIBUTES[key], self.handle),
            f"Reading the attribute {key}",
        )
        return value

    def ptx_versions(self):
        """The PTX ISA versions that the driver's JIT accepts for `target`, as (major, minor), oldest first."""
        if self.versions is None:
            self.versions = tuple(isa.probe_versions(self.target, self._compiles))
        return list(self.versions)

    def _compiles(self, const char* ptx):
        cdef CUlibrary library = NULL
        cdef CUkernel kernel
        cdef CUresult code
        with nogil:
            mode = set_capture_mode(self.api, CU_STREAM_CAPTURE_MODE_RELAXED)
            code = self.api.cuLibraryLoadData(&library, ptx, NULL, NULL, 0, NULL, NULL, 0)
            if code == CUDA_SUCCESS:
                code = self.api.cuLibraryGetKernel(&kernel, library, "probe")
                self.api.cuLibraryUnload(library)
            set_capture_mode(self.api, mode)
        if <int>code not in isa.INVALID_CODE_ERRORS:
            self.check(code, "Probing the PTX compiler")
        return code == CUDA_SUCCESS

    def memory_info(self):
        """The free and the total bytes of the device's memory."""
        cdef size_t free = 0, total = 0
        with Active(self):
            with nogil:
                code = self.api.cuMemGetInfo(&free, &total)
            self.check(code, "Reading the free memory")
        return free, total

    def synchronize(self):
        """Waits for all work on this device, whoever queued it."""
        synchronizer(self)

    def empty_cache(self):
        """Waits for all work on this device, and gives back the freed memory that Ricci keeps for reuse."""
        cache_emptier(self)

    def __enter__(self):
        blocks.push(self)
        return self

    def __exit__(self, *error):
        blocks.pop(self)

    def __reduce__(self):
        return device, (name_of(self) if self.is_reference else self.index,)

    def __str__(self):
        if self.is_reference:
            return "the reference device" if name_of(self) == "cpu" else f"the reference device as {self.target}"
        return f"GPU {self.index} ({self.name})"

    def __repr__(self):
        return f"<ricci.Device {'cpu' if self.is_reference else self.index}: {self.name}, {self.target}>"

    cdef int check(self, CUresult code, str doing) except -1:
        return self.driver.check(code, doing)

    cdef int switch(self, CUcontext* saved) except -1:
        cdef CUcontext context = NULL
        cdef CUresult code
        if self.context == NULL:
            # Never released: frameworks share it, and their memory would go with it.
            with nogil:
                code = self.api.cuDevicePrimaryCtxRetain(&context, self.handle)
            if code != CUDA_SUCCESS:
                raise self.driver.error(code, f"Creating a context on {self}", remedies.for_context(code))
            if self.context == NULL:  # another thread may have got here first
                self.context = context
        self.check(self.api.cuCtxSetCurrent(self.context), f"Selecting {self}")
        # A thread with no context means GPU 0, so leaving that one current changes nothing.
        if saved[0] == NULL and self.index == 0:
            saved[0] = self.context
        return 0


@cython.final
cdef class Active:
    """A `with` block for driver calls: the device is current, and they do not invalidate a capture."""

    def __cinit__(self, Device device not None):
        self.device = device

    def __enter__(self):
        activate(self.device, self.green_context, &self.before)

    def __exit__(self, kind, error, traceback):
        deactivate(self.device, &self.before)


cpdef Driver cuda_driver():
    """NVIDIA's driver, opened on first use but not started; None where none is installed."""
    global cuda, looked
    if not looked:
        libcuda = imported("ricci._base.libcuda")
        with discovery:
            opened = None if looked else libcuda.open_library()
            if opened is not None:
                cuda = Driver(opened.get_proc_address, opened.path)
            looked = True
    return cuda


cdef list find_gpus():
    global gpus
    with discovery:
        if gpus is None:
            driver = cuda_driver()
            if driver is None:
                raise imported("ricci._base.libcuda").missing_driver()
            found = [Device(FROM_DISCOVERY, driver, index) for index in range(driver.start())]
            for each in found:
                make_immortal(each)
            gpus = found
    return gpus


cdef void set_cleaners(Cleaner synchronize, Cleaner empty_cache) noexcept:
    """Those two methods of a device free resources, which is the job of a module that imports this one."""
    global synchronizer, cache_emptier
    synchronizer, cache_emptier = synchronize, empty_cache


cdef ContextStack device_blocks():
    return blocks


cdef list started_gpus():
    """Empty until something has needed the driver."""
    return gpus if gpus is not None else []


cdef Device gpu(Py_ssize_t index):
    cdef list found = gpus if gpus is not None else find_gpus()
    if not 0 <= index < len(found):
        raise no_such_gpu(index)
    return <Device>found[index]


cdef object no_such_gpu(object index):
    return ArgumentError(
        f"There is no GPU {index}: this process sees {counted(len(gpus), 'GPU')}, numbered from 0. "
        "Check CUDA_VISIBLE_DEVICES."
    )


cdef Device gpu_of_context():
    """The GPU of this thread's context, or GPU 0 if it has none. The driver must have been started."""
    cdef CUcontext context = NULL
    cdef CUdevice handle = 0
    cdef Device each
    if len(gpus) > 1:
        cuda.check(cuda.api.cuCtxGetCurrent(&context), "Finding this thread's context")
    if context != NULL:
        cuda.check(cuda.api.cuCtxGetDevice(&handle), "Finding this thread's device")
        for each in gpus:
            if each.handle == handle:
                return each
    return <Device>gpus[0]


cdef Device current():
    cdef list stack
    if blocks.count[0]:
        stack = blocks.entered()
        if stack:
            return <Device>stack[-1]
    kind = device_setting()
    if kind.startswith("cpu"):
        return reference(kind)
    if gpus is None:
        if not kind and cuda_driver() is None:
            return fall_back()
        find_gpus()
    return gpu_of_context()


cdef str device_setting():
    global setting_text, setting
    cdef const char* text = getenv(DEVICE_VARIABLE)
    if text == NULL:
        text = ""
    if strcmp(text, setting_text):  # Python would take ten times as long to find it unchanged
        setting_text, setting = <bytes>text, settings.device()
        launch_flags().cpu_is_forced = setting.startswith("cpu")
    return setting


def register_reference_driver(str module):
    """Names the module whose `open_driver` gives the reference device's driver. It is imported on first use."""
    global reference_module
    reference_module = module


cdef Device reference(str name):
    target = "sm_90" if name == "cpu" else name.partition(":")[2]
    if target not in reference_devices:
        driver = imported(reference_module)
        with discovery:
            if target not in reference_devices:
                reference_devices[target] = Device(FROM_DISCOVERY, driver.open_driver(target), 0, True)
    return reference_devices[target]


cdef str name_of(Device reference):
    return "cpu" if reference.target == "sm_90" else f"cpu:{reference.target}"


def chosen_reference():
    """The reference device that is current, or else the usual one. Unlike `device()`, this starts no GPU."""
    stack = blocks.entered()
    if stack and (<Device>stack[-1]).is_reference:
        return stack[-1]
    return reference(device_setting() if device_setting().startswith("cpu") else "cpu")


cdef Device fall_back():
    global warned
    if not warned:
        warned = True
        warnings.warn(
            "No NVIDIA driver is installed, so Ricci runs kernels on its reference device, the CPU, which is slow. "
            "Set RICCI_DEVICE=cpu to accept that, or RICCI_DEVICE=cuda to make it an error.",
            RuntimeWarning,
            stacklevel=callers_level(),
        )
    return reference("cpu")


def devices():
    """The GPUs that this process can see; `[]` without a driver."""
    if cuda_driver() is None:
        return []
    try:
        return list(find_gpus())
    except CudaError as error:
        if error.code == CUDA_ERROR_NO_DEVICE:
            return []
        raise


def device(which=None):
    """Finds a device. Use it in a `with` block to make it current.

    Parameters
    ----------
    which : int or str, optional
        A GPU's index, or "cpu" for the reference device. With a target, as in "cpu:sm_86", that plays another GPU
        than an H100. By default, the current device.

    Returns
    -------
    Device
    """
    if which is None:
        return current()
    if isinstance(which, Device):
        return which
    if isinstance(which, str) and which.partition(":")[0] == "cpu":
        return reference(which)
    index = as_integer(which)
    if index is None or not -2**31 <= index < 2**31:
        raise ArgumentError(f"ricci.device takes None, a GPU's index or 'cpu'; got {describe(which)}.")
    return gpu(index)


def synchronize():
    """Waits for all work on the current device."""
    current().synchronize()
