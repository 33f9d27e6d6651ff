"""Reads anyone's array into a `View`, with a reader chosen once per Python type."""

import sys

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport INT64_MAX

from ricci._base.threads cimport hold_core_lock, shared_word
from ricci._core.device.device cimport Active, Device, gpu
from ricci._core.device.frameworks cimport Framework, all_frameworks
from ricci._core.device.stream cimport current_stream
from ricci._core.device.timeline cimport LEGACY_STREAM, StreamHandle, canonical
from ricci._core.memory.adapters.exchange cimport exchange_table, framework_with_table
from ricci._core.memory.adapters.torch_table cimport hidden_state, read_declined
from ricci._core.memory.array cimport MAX_DIMS, ArrayBase
from ricci._core.memory.dlpack cimport (
    DL_COPIED,
    DL_CPU,
    DL_CUDA,
    DL_CUDA_HOST,
    DL_CUDA_MANAGED,
    DL_READ_ONLY,
    DLManagedTensor,
    DLManagedTensorVersioned,
    DLTensor,
    forget_error,
    item_bytes,
)
from ricci._driver cimport (
    CU_MEMORYTYPE_HOST,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    CUpointer_attribute,
)

from ricci._base.wording import describe, type_name
from ricci._core.memory import interfaces
from ricci.errors import ArgumentError, RicciError
from ricci._core.memory.adapters import cupy, jax, torch  # no-cython-lint; each registers itself

cdef Readers readers
cdef shared_word version = 0  # of `readers`
cdef list kept_types = [None] * KNOWN_TYPES  # so that no address in `readers` is reused
cdef int next_entry = 0


cdef Readers* all_readers() noexcept:
    return &readers


cdef struct ThreadReaders:
    Readers readers
    uint64_t version


cdef extern from *:
    """
    #define RICCI_DECLARE_OWN(size) static RICCI_PER_THREAD uint64_t ricci_own[(size + 7) / 8]
    """
    void declare_own "RICCI_DECLARE_OWN"(size_t size) noexcept  # Cython has no thread-local variables
    void* own_memory "ricci_own"


cdef Readers* readers_of_thread() noexcept:
    """This thread's copy of the table, for a launch that takes no lock."""
    declare_own(sizeof(ThreadReaders))
    cdef ThreadReaders* own = <ThreadReaders*>own_memory
    if own.version != version:
        hold_core_lock()
        own.readers, own.version = readers, version
    return &own.readers


@cython.final
@cython.freelist(8)
cdef class Strided:
    """An array that may be passed without being contiguous."""

    def __reduce__(self):
        return strided, (self.array,)

    def __repr__(self):
        return f"ricci.strided(<{type_name(self.array)}>)"


def strided(array):
    """Allows a view that is not C-contiguous. The kernel gets the address of its first element."""
    cdef Reader reader
    find_reader(array, &reader)
    if reader.form == FORM_STRIDED:
        return array
    if reader.form >= FORM_OTHER:
        raise ArgumentError(f"ricci.strided takes an array; got {describe(array)}.")
    cdef Strided wrapper = Strided.__new__(Strided)
    wrapper.array = array
    return wrapper


cdef int find_reader(object value, Reader* reader) except -1:
    global next_entry, version
    cdef int index
    cdef Reader* known = known_reader(&readers, <PyObject*>value)
    if known != NULL:
        reader[0] = known[0]
    else:
        choose_reader(type(value), reader)
        index = next_entry
        next_entry = (next_entry + 1) % KNOWN_TYPES
        readers.entries[index] = reader[0]
        version += 1
        kept_types[index] = type(value)
    if reader.form == FORM_OTHER and not isinstance(value, (int, float)):
        reader.form = protocol_of(value)  # set on the instance, perhaps
    return 0


cdef int choose_reader(object kind, Reader* reader) except -1:
    reader.kind = <void*>kind
    reader.exchange, reader.scalar_dtype = exchange_table(kind), 0
    cdef Framework framework = framework_of(kind, reader.exchange)
    reader.framework = <PyObject*>framework if framework is not None else NULL
    if issubclass(kind, ArrayBase):
        reader.form = FORM_ARRAY
    elif kind is Strided:
        reader.form = FORM_STRIDED
    elif framework is not None and framework.is_immutable:
        reader.form = FORM_DLPACK  # JAX's array interface does not wait for the array to be computed
    elif reader.exchange != NULL:
        reader.form = FORM_EXCHANGE
    elif derives_from(kind, "torch", "Tensor"):
        reader.form = FORM_OLD_TORCH
    elif derives_from(kind, "numpy", "generic"):
        reader.form, reader.scalar_dtype = FORM_NUMPY_SCALAR, interfaces.numpy_scalar_code(kind)
    elif issubclass(kind, (bytes, bytearray, memoryview)) or interfaces.is_ctypes_value(kind):
        reader.form, reader.scalar_dtype = FORM_BYTES, interfaces.ctypes_scalar_code(kind)
    else:
        reader.form = protocol_of(kind)
    cdef Exchange* adapted = <Exchange*>framework.table_for(kind) if framework is not None else NULL
    if adapted != NULL and reader.form in (FORM_CUDA_INTERFACE, FORM_DLPACK):
        reader.form, reader.protocol, reader.exchange = FORM_ADAPTED, reader.form, adapted
    return 0


cdef Framework framework_of(object kind, Exchange* exchange):
    cdef Framework framework
    for framework in all_frameworks():
        if derives_from(kind, framework.array_module, framework.array_class):
            return framework
    return framework_with_table(exchange) if exchange != NULL else None


cdef bint derives_from(object kind, str module, str name) except -1:
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


cdef Form protocol_of(object thing) except *:
    if hasattr(thing, "__cuda_array_interface__"):
        return FORM_CUDA_INTERFACE
    if hasattr(thing, "__array_interface__"):
        return FORM_HOST_INTERFACE
    return FORM_DLPACK if hasattr(thing, "__dlpack__") else FORM_OTHER


cdef object read_array(object value, Reader* reader, View* view, object stream, str label):
    """Fills `view`, and returns the object that keeps the memory alive.

    `stream` is the user's choice, which a DLPack producer is told about.
    """
    cdef DLTensor tensor
    view.framework = reader.framework
    view.readonly = view.ran_python = False
    view.stream = NULL
    if reader.form == FORM_ARRAY:
        return read_own(<ArrayBase>value, view, label)
    try:
        if not has_table(reader):
            return read_slowly(value, reader.form, view, stream, label)
        if reader.exchange.view(<PyObject*>value, &tensor) != 0:
            forget_error()
            if reader.form == FORM_ADAPTED:
                return read_slowly(value, reader.protocol, view, stream, label)
            refuse_if(read_declined(reader.exchange, value, &tensor), label)
        read_tensor(&tensor, view, FRAMEWORK, value, label)
        view.readonly = (<Framework>reader.framework).is_immutable
        return value
    except (RicciError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ArgumentError(
            f"{label}: cannot read this {type_name(value)}: {reason}. Pass a plain, dense array."
        ) from error


cdef int refuse_if(str problem, str label) except -1:
    if problem is not None:
        raise ArgumentError(f"{label}: {problem}")
    return 0


cdef object read_own(ArrayBase array, View* view, str label):
    if array.allocation is None:
        raise ArgumentError(f"{label}: this Array is closed. Pass a live one.")
    view.address = array.address
    view.low, view.high = 0, array.nbytes
    view.dtype = array.code
    view.itemsize = array.itemsize
    view.contiguous = True
    view.empty = array.nbytes == 0
    view.origin = OWN
    view.device = <PyObject*>array.device
    return array.allocation


cdef object read_slowly(object value, Form form, View* view, object stream, str label):
    view.ran_python = True
    interfaces.refuse_masked(value, label)
    if form == FORM_OLD_TORCH:
        capsule = sys.modules["torch"].utils.dlpack.to_dlpack(value.detach())
        refuse_if(hidden_state(value), label)
        return read_capsule(capsule, view, value, label)
    if form == FORM_HOST_INTERFACE:
        read_interface(interfaces.read(value, value.__array_interface__), view, value, label)
        return value
    if form == FORM_CUDA_INTERFACE:
        try:
            interface = value.__cuda_array_interface__
        except Exception:
            # Libraries withhold it for dtypes that it cannot spell, and for arrays on the CPU.
            if not hasattr(value, "__dlpack__"):
                raise
        else:
            described = interfaces.read(value, interface)
            # Before version 3 it says nothing of streams, so the array may still be being computed.
            if "stream" in interface or not hasattr(value, "__dlpack_device__"):
                read_interface(described, view, value, label)
                locate(view, described.stream, value, label)
                return value
    return read_dlpack(value, view, stream, label)


cdef int read_interface(object described, View* view, object value, str label) except -1:
    view.address = described.address
    view.readonly = described.readonly
    view.dtype = described.code
    view.itemsize = described.itemsize
    view.origin = HOST
    view.device = NULL
    view.ndim = len(described.shape)
    if view.ndim > MAX_DIMS:
        raise ValueError(f"it has {view.ndim} dimensions")
    for axis in range(view.ndim):
        view.shape[axis] = described.shape[axis]
        if described.strides is not None:
            view.strides[axis] = described.strides[axis]
    return measure(view, described.strides is not None, value, label)


cdef int locate(View* view, object stream, object value, str label) except -1:
    """Asks the driver where the memory is, which the CUDA array interface does not say."""
    cdef CUpointer_attribute[2] attributes = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL]
    cdef int memory_type = 0, index = 0
    cdef void* answers[2]
    answers[0], answers[1] = &memory_type, &index
    if view.empty:
        return 0
    cdef Device first = gpu(0)
    first.check(first.api.cuPointerGetAttributes(2, attributes, answers, view.address), "Locating an array")
    if memory_type == 0:
        raise ArgumentError(
            f"{label}: the address {view.address:#x} of this {type_name(value)} is not GPU memory. "
            "Pass a live device array."
        )
    if memory_type != CU_MEMORYTYPE_HOST:
        device = gpu(index)
        view.device = <PyObject*>device
        view.origin = UNORDERED
    if view.framework != NULL and view.device != NULL:
        view.origin = FRAMEWORK
    elif stream is not None:
        view.origin, view.stream = ANNOUNCED, canonical(stream)
    return 0


cdef object read_dlpack(object value, View* view, object stream, str label):
    cdef Framework framework = <Framework>view.framework if view.framework != NULL else None
    cdef StreamHandle ready_on = None
    if framework is not None and framework.is_immutable and hasattr(value, "is_deleted") and value.is_deleted():
        raise ArgumentError(f"{label}: this JAX array has been deleted or donated. Pass a live one.")
    options = {}
    device_type, index = value.__dlpack_device__()
    if device_type in (DL_CUDA, DL_CUDA_MANAGED):
        ready_on = current_stream(stream, gpu(index)) if framework is None else framework.current_stream(gpu(index))
    if ready_on is not None:  # without one, JAX blocks until the array is ready
        view.stream = ready_on.handle
        options["stream"] = <size_t>ready_on.handle or LEGACY_STREAM
    if framework is not None and device_type == DL_CUDA:
        with Active(gpu(index)):  # JAX queries events, which this thread's capture would not survive otherwise
            capsule = export_capsule(value, options)
    else:
        capsule = export_capsule(value, options)
    keeper = read_capsule(capsule, view, value, label)
    # JAX's capsules do not say that they are read-only.
    view.readonly |= framework is not None and framework.is_immutable
    return keeper


cdef object export_capsule(object value, dict options):
    try:
        return value.__dlpack__(max_version=(1, 1), **options)
    except TypeError:
        return value.__dlpack__(**options)


cdef object read_capsule(object capsule, View* view, object value, str label):
    """The capsule is left unconsumed, so dropping it releases the tensor."""
    cdef DLManagedTensorVersioned* versioned
    cdef DLTensor* tensor
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        versioned = <DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        if versioned.major != 1:
            raise BufferError(f"it speaks DLPack {versioned.major}, not 1")
        view.readonly = versioned.flags & (DL_READ_ONLY | DL_COPIED) != 0  # writes to a copy would be lost
        tensor = &versioned.tensor
    elif PyCapsule_IsValid(capsule, "dltensor"):
        tensor = &(<DLManagedTensor*>PyCapsule_GetPointer(capsule, "dltensor")).tensor
    else:
        raise BufferError("__dlpack__ did not return an unused DLPack capsule")
    read_tensor(tensor, view, READY if view.framework == NULL else FRAMEWORK, value, label)
    return capsule


cdef inline int read_tensor(DLTensor* tensor, View* view, Origin origin, object value, str label) except -1:
    cdef int axis
    if not has_usable_shape(tensor):
        raise ArgumentError(f"{label}: this {type_name(value)} has no usable shape. Pass a plain, dense array.")
    view.address = tensor_address(tensor)
    view.dtype = tensor.dtype
    view.itemsize = item_bytes(tensor.dtype)
    view.ndim = tensor.ndim
    if not measure_dense(tensor, view):
        for axis in range(tensor.ndim):
            view.shape[axis] = tensor.shape[axis]
            if tensor.strides != NULL:
                stride = <double>tensor.strides[axis] * view.itemsize
                view.strides[axis] = <int64_t>max(min(stride, 2.0 ** 62), -2.0 ** 62)  # or it could wrap to a dense one
        measure(view, tensor.strides != NULL, value, label)
    if tensor.device_type == DL_CUDA or tensor.device_type == DL_CUDA_MANAGED:
        device = gpu(tensor.device_id)
        view.device = <PyObject*>device
        view.origin = origin
    elif tensor.device_type == DL_CPU or tensor.device_type == DL_CUDA_HOST:
        view.device = NULL
        view.origin = HOST
    else:
        raise ArgumentError(
            f"{label}: this {type_name(value)} is on neither a CUDA device nor the CPU "
            f"(DLPack device type {tensor.device_type}). Move it to the GPU."
        )
    return 0


cdef inline bint measure_dense(DLTensor* tensor, View* view) noexcept:
    """`measure` for the usual tensor, which needs no care about overflow. Returns False for any other."""
    cdef uint64_t size = 1
    cdef int axis
    for axis in range(tensor.ndim - 1, -1, -1):
        if (size | (<uint64_t>tensor.shape[axis] - 1)) >> 31:
            return False
        if tensor.strides != NULL and <uint64_t>tensor.strides[axis] != size:
            return False
        view.shape[axis], view.strides[axis] = tensor.shape[axis], size * view.itemsize
        size *= tensor.shape[axis]
    view.contiguous, view.empty, view.low, view.high = True, False, 0, size * view.itemsize
    return view.address != 0 and not size >> 32


cdef inline int measure(View* view, bint has_strides, object value, str label) except -1:
    """Works out the span and contiguity, and refuses an array with no memory behind it."""
    cdef int axis
    cdef int64_t extent
    cdef uint64_t dense = view.itemsize
    cdef double low = 0, high = view.itemsize, reach  # doubles cannot overflow, and are exact for real arrays
    view.contiguous, view.empty = True, False
    for axis in range(view.ndim - 1, -1, -1):
        extent = view.shape[axis]
        if not has_strides:
            view.strides[axis] = dense
        if extent > 1:
            view.contiguous &= <uint64_t>view.strides[axis] == dense
            reach = <double>view.strides[axis] * (extent - 1)
            if reach < 0:
                low += reach
            else:
                high += reach
            dense *= extent
        elif extent == 0:
            view.empty = True
        elif extent < 0:
            high = <double>INT64_MAX
    if view.empty:
        view.contiguous, view.low, view.high = True, 0, 0
    elif high - low >= 1ULL << 53:
        raise ArgumentError(f"{label}: this {type_name(value)} has an impossible shape. Pass a real array.")
    elif view.address == 0:
        raise ArgumentError(
            f"{label}: this {type_name(value)} has elements but a null pointer, like a DTensor or a FakeTensor. "
            "Pass a tensor that holds data, such as .to_local()."
        )
    else:
        view.low, view.high = <int64_t>low, <int64_t>high
    return 0
