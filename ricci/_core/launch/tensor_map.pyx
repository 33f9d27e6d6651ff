# cython: binding=False, embedsignature=True, embedsignature.format=clinic
"""TMA descriptors, checked and then encoded by the driver."""

cimport cython
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
from libc.limits cimport LLONG_MAX
from libc.stdint cimport uint64_t
from libc.string cimport memcmp, memcpy

from ricci._core.device.device cimport current, enter, gpu, leave
from ricci._core.launch.integers cimport int_value, is_int
from ricci._core.launch.shape cimport read_flag
from ricci._core.launch.tensor_layout cimport check_address, check_layout, spans_less
from ricci._core.memory.allocation cimport PINNED, Allocation
from ricci._core.memory.array cimport ArrayBase
from ricci._core.memory.dlpack cimport DL_BFLOAT, DL_COMPLEX, DL_CUDA, DL_FLOAT, DL_INT, DLTensor, item_bytes
from ricci._core.memory.operands cimport mapped_address
from ricci._core.memory.tensors cimport PlainTensor, read_plain_tensor
from ricci._core.memory.views cimport (
    FORM_ARRAY,
    FORM_EXCHANGE,
    FORM_OTHER,
    FORM_STRIDED,
    HOST,
    OWN,
    Reader,
    Readers,
    Strided,
    View,
    all_readers,
    find_reader,
    known_reader,
    read_array,
)
from ricci._driver cimport (
    CUcontext,
    CUresult,
    CUtensorMap,
    CUtensorMapDataType,
    CUtensorMapFloatOOBfill,
    CUtensorMapInterleave,
    CUtensorMapL2promotion,
    CUtensorMapSwizzle,
)

from ricci import dtypes
from ricci._base.wording import describe
from ricci.errors import ArgumentError


cdef extern from *:
    """
    /* Cython's own `__new__` makes a tuple each time. */
    #define ricci_new_instance(type, args) ((PyTypeObject*)(type))->tp_new((PyTypeObject*)(type), args, NULL)
    """
    object new_instance "ricci_new_instance"(PyObject* kind, object arguments)


cdef enum:
    CACHE_BITS = 7


cdef struct CachedMap:
    void* device
    TensorLayout layout
    char[MAP_BYTES] data


cdef CachedMap cached_maps[1 << CACHE_BITS]
cdef object UNFINISHED = object(), ZERO = 0, UNFINISHED_ARGUMENTS = (UNFINISHED, None)
cdef Readers* readers = all_readers()


@cython.final
@cython.freelist(16)
cdef class TensorMap:
    """TensorMap(array, box, *, swizzle=0, element_strides=None, interleave=0, l2_promotion=0, nan_fill=False)

    A tiled TMA descriptor, passed to a kernel by value. It keeps `array` alive, and counts as it in a launch.

    Parameters
    ----------
    array
        Of rank 1 to 5. Its last axis must be dense, and its other strides multiples of 16 bytes.
    box, element_strides : sequence of int
        The tile that one copy covers, and the steps through it, in the array's own axis order.
    swizzle : 0, 32, 64 or 128
    interleave : 0, 16 or 32
    l2_promotion : 0, 64, 128 or 256
    nan_fill : bool
        Reads outside the array give NaN, not zero.

    Attributes
    ----------
    array
        The array that the map describes, or None if `create_tensor_map` made it from an address.
    device : Device
        The device that the map was made for.
    """

    def __cinit__(self, array, box, *, swizzle=0, element_strides=None, interleave=0, l2_promotion=0, nan_fill=False):
        self.data = <char*>((<size_t>self.room + 63) & -64)
        if array is UNFINISHED:
            return
        cdef TensorLayout* layout = &self.layout
        read_options(layout, swizzle, interleave, l2_promotion, nan_fill, "TensorMap")
        cdef bint is_tensor = read_map_array(self, array, "TensorMap")
        describe_array(self, layout.interleave and count_of(box) == self.form.ndim - 1, "TensorMap")
        read_list(box, layout.box, layout.rank, "box", "TensorMap", True)
        read_element_strides(element_strides, layout, "TensorMap")
        encode_cached(self) if is_tensor else encode(self)

    @staticmethod
    def im2col(
        array, lower_corner, upper_corner, channels, pixels, *,
        swizzle=0, element_strides=None, interleave=0, l2_promotion=0, nan_fill=False,
    ):
        """A descriptor that gathers `pixels` positions of `channels` values each, from an NWC, NHWC or NDHWC array.

        Parameters
        ----------
        array
            Of rank 3 to 5.
        lower_corner, upper_corner : sequence of int
            An offset for each spatial axis, in the array's order. The positions visited along an axis run from
            `lower_corner` to below its extent plus `upper_corner`. For a convolution they are `-padding` and
            `padding - (filter - 1) * dilation`.
        channels : int
            Values at each position, up to 256.
        pixels : int
            Positions in one copy, up to 1,024.
        element_strides : sequence of int
            The step along each axis of the array. For a convolution, the spatial ones are its strides.
        swizzle, interleave, l2_promotion, nan_fill
            As for `TensorMap`.
        """
        cdef TensorMap self = unfinished_map()
        cdef TensorLayout* layout = &self.layout
        caller = "TensorMap.im2col"
        layout.is_im2col = True
        read_options(layout, swizzle, interleave, l2_promotion, nan_fill, caller)
        read_map_array(self, array, caller)
        describe_array(self, layout.interleave and count_of(lower_corner) == self.form.ndim - 3, caller)
        if layout.rank >= 3:
            read_list(lower_corner, layout.lower, layout.rank - 2, "lower_corner", caller, True)
            read_list(upper_corner, layout.upper, layout.rank - 2, "upper_corner", caller, True)
        layout.box[0], layout.box[1] = read_number(channels, "channels", caller), read_number(pixels, "pixels", caller)
        read_element_strides(element_strides, layout, caller)
        encode(self)
        return self

    def rebind(self, array):
        """A new map like this one, for another array of the same shape, strides and dtype.

        Parameters
        ----------
        array
            The new map keeps it alive. It may be on another device.
        """
        cdef TensorMap fresh = unfinished_map()
        if self.array is None:
            raise ArgumentError("rebind: this map was made from an address. Call create_tensor_map with the new one.")
        memcpy(&fresh.layout, &self.layout, sizeof(TensorLayout))
        read_map_array(fresh, array, "rebind")
        if memcmp(&fresh.form, &self.form, sizeof(Form)):
            raise ArgumentError(
                f"rebind: this map is for {in_words(&self.form)}, but the array is {in_words(&fresh.form)}. "
                "Make a new TensorMap for it."
            )
        readdress(fresh, self.data) if fresh.device is self.device else encode(fresh)
        return fresh

    def __bytes__(self):
        return self.data[:MAP_BYTES]

    def __reduce__(self):
        raise ArgumentError("A TensorMap holds an address of this process and cannot be pickled. Make a new one there.")

    def __repr__(self):
        cdef TensorLayout* layout = &self.layout
        shape = tuple(layout.extents)[:layout.rank][::-1]
        tile = f"box {tuple(layout.box)[:layout.rank][::-1]}"
        if layout.is_im2col:
            tile = f"im2col of {layout.box[1]} pixels by {layout.box[0]} channels"
        element = f"data type {layout.data_type}" if self.array is None else dtypes.name_of(self.form.dtype)
        swizzle = f", swizzle {16 << min(layout.swizzle, 3)}" if layout.swizzle else ""
        return f"<ricci.TensorMap {element} {shape}, {tile}{swizzle}, on {self.device}>"


def create_tensor_map(
    data_type, rank, global_address, global_dim, global_stride, box_dim, element_strides,
    interleave, swizzle, l2_promotion, oob_fill,
):
    """A tiled `TensorMap` on the current device, from the arguments of `cuTensorMapEncodeTiled`.

    Axis 0 is the innermost, `global_stride` has `rank - 1` entries in bytes, and the options are the driver's
    enum values. The address is trusted: the map keeps nothing alive, and orders nothing.
    """
    return raw_map(
        data_type, rank, global_address, global_dim, global_stride, box_dim, element_strides,
        interleave, swizzle, l2_promotion, oob_fill, None)


def raw_map(
    data_type, rank, global_address, global_dim, global_stride, box_dim, element_strides,
    interleave, swizzle, l2_promotion, oob_fill, corners,
):
    """With the lower and upper `corners`, it is an im2col map, and the box is its channels and pixels."""
    cdef TensorMap self = unfinished_map()
    cdef TensorLayout* layout = &self.layout
    caller = "create_tensor_map"
    layout.is_raw, layout.is_im2col = True, corners is not None
    layout.data_type = read_between(data_type, 0, 15, "data_type")
    layout.rank = read_between(rank, 1, MAX_RANK, "rank")
    layout.interleave = read_between(interleave, 0, 2, "interleave")
    layout.swizzle = read_between(swizzle, 0, 6, "swizzle")
    layout.l2_promotion = read_between(l2_promotion, 0, 3, "l2_promotion")
    layout.fill = read_between(oob_fill, 0, 1, "oob_fill")
    layout.address = read_number(global_address, "global_address", caller)
    read_list(global_dim, layout.extents, layout.rank, "global_dim", caller, False)
    read_list(global_stride, &layout.strides[1], layout.rank - 1, "global_stride", caller, False)
    read_list(box_dim, layout.box, 2 if layout.is_im2col else layout.rank, "box_dim", caller, False)
    if layout.is_im2col and layout.rank >= 3:
        read_list(corners[0], layout.lower, layout.rank - 2, "lower_corner", caller, False)
        read_list(corners[1], layout.upper, layout.rank - 2, "upper_corner", caller, False)
    read_list(element_strides, layout.element_strides, layout.rank, "element_strides", caller, False)
    self.device = current()
    encode(self)
    return self


def map_from_start(array, data_type, shape, strides, box, swizzle, nan_fill, str caller):
    """A map as Triton encodes one: it counts as `array`, but has its own shape and byte strides, outermost first."""
    cdef TensorMap self = unfinished_map()
    cdef TensorLayout* layout = &self.layout
    layout.data_type, layout.rank = data_type, read_between(len(box), 1, MAX_RANK, "rank")
    layout.swizzle, layout.l2_promotion, layout.fill = swizzle, 2, nan_fill
    cdef bint is_tensor = read_map_array(self, array, caller)
    read_list(shape, layout.extents, layout.rank, "shape", caller, True)
    read_list(strides, layout.strides, layout.rank, "strides", caller, True)
    read_list(box, layout.box, layout.rank, "box", caller, True)
    read_element_strides(None, layout, caller)
    encode_cached(self) if is_tensor else encode(self)
    return self


cdef inline TensorMap unfinished_map():
    return <TensorMap>new_instance(<PyObject*>TensorMap, UNFINISHED_ARGUMENTS)


cdef inline bint read_plain(PyObject* value, int64_t* number) noexcept:
    cdef int overflow
    if not is_int(value):
        return False
    number[0] = int_value(value, &overflow)
    return not overflow and number[0] != -LLONG_MAX - 1


cdef inline int64_t read_number(object value, str what, str caller) except? -1:
    cdef int64_t number = 0
    return number if read_plain(<PyObject*>value, &number) else read_unusual_number(value, what, caller)


cdef int64_t read_unusual_number(object value, str what, str caller) except? -1:
    cdef int64_t number = 0
    if not PyIndex_Check(value) or isinstance(value, bool) or hasattr(value, "__len__"):
        raise ArgumentError(f"{caller}: {what} takes integers; got {describe(value)}.")
    exact = int(PyNumber_Index(value))
    if not read_plain(<PyObject*>exact, &number):
        raise ArgumentError(f"{caller}: {what} has {describe(exact)}, which is far out of range. Use a smaller one.")
    return number


cdef int64_t read_between(object value, int lowest, int highest, str what) except -1:
    cdef int64_t number = read_number(value, what, "create_tensor_map")
    if not lowest <= number <= highest:
        hint = "Reshape the array." if what == "rank" else "Pass the driver's enum value, not a size in bytes."
        raise ArgumentError(f"create_tensor_map: {what} is {number:,}, but must be from {lowest} to {highest}. {hint}")
    return number


cdef Py_ssize_t count_of(object values) except -2:
    try:
        return len(values)
    except TypeError:
        return -1


cdef inline int read_list(object values, int64_t* target, int count, str what, str caller, bint reverse) except -1:
    cdef int index
    if type(values) is tuple and PyTuple_GET_SIZE(values) == count:
        for index in range(count):
            if not read_plain(PyTuple_GET_ITEM(values, index), &target[count - 1 - index if reverse else index]):
                break
        else:
            return 0
    return read_unusual_list(values, target, count, what, caller, reverse)


cdef int read_unusual_list(object values, int64_t* target, int count, str what, str caller, bint reverse) except -1:
    cdef int index
    cdef tuple items = <tuple>values if type(values) is tuple else as_tuple(values, count, what, caller)
    if len(items) != count:
        raise wrong_length(len(items), count, what, caller)
    for index in range(count):
        target[count - 1 - index if reverse else index] = read_number(items[index], what, caller)
    return 0


cdef tuple as_tuple(object values, int count, str what, str caller):
    cdef Py_ssize_t length = count_of(values)
    if length < 0 and count == 1 and PyIndex_Check(values):
        return (values,)
    if length < 0 or isinstance(values, (str, bytes, dict, set, frozenset)):
        raise ArgumentError(f"{caller}: {what} is a list of {count} integers; got {describe(values)}.")
    if length != count:
        raise wrong_length(length, count, what, caller)
    return tuple(values)


cdef object wrong_length(Py_ssize_t length, int count, str what, str caller):
    axes = {"global_stride": "axis but the innermost", "lower_corner": "spatial axis", "upper_corner": "spatial axis"}
    return ArgumentError(
        f"{caller}: {what} has {length:,} entries, but needs {count}. Give one for each {axes.get(what, 'axis')}."
    )


cdef inline int read_element_strides(object values, TensorLayout* layout, str caller) except -1:
    cdef int axis
    if values is not None:
        return read_list(values, layout.element_strides, layout.rank, "element_strides", caller, True)
    for axis in range(MAX_RANK):
        layout.element_strides[axis] = 1
    return 0


cdef inline int read_size(object value, int smallest, int count, str what, str caller) except -1:
    """The driver's number for 0, or for one of `count` sizes that double from `smallest`."""
    cdef int64_t nbytes = read_number(value, what, caller)
    if nbytes == 0:
        return 0
    if nbytes == smallest or nbytes == 2 * smallest or (nbytes == 4 * smallest and count == 3):
        return 3 if nbytes == 4 * smallest else 2 if nbytes == 2 * smallest else 1
    raise wrong_size(nbytes, smallest, count, what, caller)


cdef object wrong_size(int64_t nbytes, int smallest, int count, str what, str caller):
    choices = ", ".join([str(smallest << index) for index in range(count)])
    return ArgumentError(f"{caller}: {what} is {nbytes:,}, but is a size in bytes. Use one of 0, {choices}.")


cdef inline int read_options(
    TensorLayout* layout, object swizzle, object interleave, object l2_promotion, object nan_fill, str caller
) except -1:
    if swizzle is not ZERO:
        layout.swizzle = read_size(swizzle, 32, 3, "swizzle", caller)
    if interleave is not ZERO:
        layout.interleave = read_size(interleave, 16, 2, "interleave", caller)
    if l2_promotion is not ZERO:
        layout.l2_promotion = read_size(l2_promotion, 64, 3, "l2_promotion", caller)
    layout.fill = nan_fill is not False and read_flag(nan_fill, "nan_fill", caller)
    return 0


cdef inline int read_map_array(TensorMap self, object array, str caller) except -1:
    """Notes the array with its device, address and form. Returns whether it is a plain tensor on a GPU."""
    cdef Reader* reader = known_reader(readers, <PyObject*>array)
    cdef PlainTensor plain
    cdef DLTensor* tensor = &plain.dlpack
    cdef int axis
    if not (
        reader != NULL and reader.form == FORM_EXCHANGE and read_plain_tensor(reader.exchange, <PyObject*>array, &plain)
        and tensor.device_type == DL_CUDA and 1 <= tensor.ndim <= MAX_RANK and tensor.strides != NULL
        and tensor.dtype & 0xFF != DL_COMPLEX
    ):
        return read_any_array(self, array, caller)
    for axis in range(tensor.ndim):
        if tensor.shape[axis] <= 1 or <uint64_t>tensor.strides[axis] >> 40:  # such a stride must be chosen, or refused
            return read_any_array(self, array, caller)
        self.form.shape[axis] = tensor.shape[axis]
        self.form.strides[axis] = tensor.strides[axis] * item_bytes(tensor.dtype)
    self.form.dtype, self.form.ndim, self.device, self.array = tensor.dtype, tensor.ndim, gpu(tensor.device_id), array
    self.array_address = self.layout.address = plain.address
    return True


cdef int read_any_array(TensorMap self, object array, str caller) except -1:
    cdef Reader reader
    cdef View view
    cdef Form* form = &self.form
    cdef int axis
    find_reader(array, &reader)
    if reader.form == FORM_STRIDED:
        return read_map_array(self, (<Strided>array).array, caller)
    if reader.form >= FORM_OTHER:
        raise ArgumentError(f"{caller} takes an array; got {describe(array)}. For an address, use create_tensor_map.")
    keeper = read_array(array, &reader, &view, None, caller)
    form.dtype, form.ndim = view.dtype, len((<ArrayBase>array).shape) if reader.form == FORM_ARRAY else view.ndim
    if not 1 <= form.ndim <= MAX_RANK + 1:
        raise wrong_rank(form.ndim, caller)
    cdef int64_t dense = view.itemsize
    for axis in range(form.ndim - 1, -1, -1):
        form.shape[axis] = (<ArrayBase>array).shape[axis] if reader.form == FORM_ARRAY else view.shape[axis]
        if view.empty:
            form.strides[axis] = view.itemsize if axis == form.ndim - 1 else 0
        elif form.shape[axis] > 1:
            form.strides[axis] = dense if reader.form == FORM_ARRAY else view.strides[axis]
            dense = form.strides[axis] * form.shape[axis]
        else:
            form.strides[axis] = view.itemsize if axis == form.ndim - 1 else usable_stride(dense, &self.layout)
    cdef bint on_host = view.device == NULL or (view.origin == OWN and (<Allocation>keeper).memory.source == PINNED)
    self.device = current() if on_host else <Device>view.device
    self.array, self.array_address, self.layout.address = array, view.address, view.address
    if view.origin == HOST and not view.empty:
        self.layout.address = mapped_address(view.address, view.low, view.high, keeper, caller, self.device)
    return 0


cdef inline int64_t usable_stride(int64_t dense, TensorLayout* layout) noexcept:
    cdef int64_t step = 32 if layout.interleave == 2 else 16
    return (dense + step - 1) & -step if 0 < dense < (1LL << 40) - step else step


cdef object wrong_rank(int ndim, str caller):
    return ArgumentError(f"{caller}: the array has {ndim} axes, but a map has rank 1 to 5. Reshape it.")


cdef inline int describe_array(TensorMap self, bint last_axis_is_slice, str caller) except -1:
    cdef Form* form = &self.form
    cdef TensorLayout* layout = &self.layout
    cdef int axis, last = form.ndim - 1, itemsize = (form.dtype >> 8 & 0xFF) >> 3
    layout.data_type, layout.rank = data_type_of(form.dtype, caller), form.ndim - last_axis_is_slice
    if not 1 <= layout.rank <= MAX_RANK:
        raise wrong_rank(form.ndim, caller)
    if form.strides[last] != itemsize:
        raise ArgumentError(
            f"{caller}: the stride of axis {last} is {form.strides[last]:,} bytes, but the last axis must be dense "
            f"({itemsize}). Pass a contiguous copy, or a transpose that puts the dense axis last."
        )
    if last_axis_is_slice and (
        form.shape[last] * itemsize != 8 << layout.interleave
        or (form.shape[last - 1] > 1 and form.strides[last - 1] != 8 << layout.interleave)
    ):
        raise ArgumentError(
            f"{caller}: axis {last} is left out of the box, so it must be a slice of {8 << layout.interleave} bytes, "
            f"with no gaps between slices. Give it {(8 << layout.interleave) // itemsize} elements."
        )
    for axis in range(layout.rank):
        layout.extents[axis] = form.shape[layout.rank - 1 - axis]
        layout.strides[axis] = form.strides[layout.rank - 1 - axis]
    return 0


cdef inline int data_type_of(uint32_t dtype, str caller) except -1:
    """A copy does not look at values, so types that the driver lacks go as unsigned integers."""
    cdef int kind = dtype & 0xFF, bits = dtype >> 8 & 0xFF
    if dtype >> 16 != 1 or bits not in (8, 16, 32, 64):
        raise ArgumentError(
            f"{caller}: a map cannot hold {dtypes.name_of(dtype)} elements. View them as numbers of 1 to 8 bytes."
        )
    if bits == 16:
        return 6 if kind == DL_FLOAT else 9 if kind == DL_BFLOAT else 1
    if bits == 32:
        return 7 if kind == DL_FLOAT else 3 if kind == DL_INT else 2
    return 0 if bits == 8 else 8 if kind == DL_FLOAT else 5 if kind == DL_INT else 4


cdef str in_words(Form* form):
    shape, strides = tuple(form.shape)[:form.ndim], tuple(form.strides)[:form.ndim]
    return f"{dtypes.name_of(form.dtype)} {shape} with byte strides {strides}"


cdef TensorMap map_on(TensorMap model, Device device):
    """A map like `model`, at the same address, in another device's encoding. It keeps no array alive."""
    cdef TensorMap other = unfinished_map()
    memcpy(&other.layout, &model.layout, sizeof(TensorLayout))
    other.device = device
    encode(other)
    return other


cdef TensorMap map_at(TensorMap model, uint64_t address):
    """A map like `model` at another address of its device. It keeps no array alive."""
    cdef TensorMap moved = unfinished_map()
    memcpy(&moved.layout, &model.layout, sizeof(TensorLayout))
    moved.device, moved.layout.address = model.device, address
    readdress(moved, model.data)
    return moved


cdef inline int readdress(TensorMap self, const char* cached) except -1:
    """Copies a map of the same layout and device, which has passed every other check."""
    cdef CUcontext saved
    check_address(&self.layout)
    memcpy(self.data, cached, MAP_BYTES)
    enter(self.device, &saved)
    code = self.device.api.cuTensorMapReplaceAddress(<CUtensorMap*>self.data, <void*>self.layout.address)
    leave(self.device, saved)
    return finish(self, code)


cdef inline int encode_cached(TensorMap self) except -1:
    """A training step makes the same few layouts each time, and a new address costs the driver less than a new map."""
    cdef TensorLayout* layout = &self.layout
    cdef uint64_t key = layout.extents[0] + 31 * layout.extents[1] + 961 * layout.extents[2] + layout.data_type
    key += (layout.box[0] << 20) + (layout.box[1] << 29) + (layout.swizzle << 38)
    cdef CachedMap* cached = &cached_maps[key * 0x9E3779B97F4A7C15ULL >> (64 - CACHE_BITS)]
    cached.layout.address = layout.address
    if cached.device == <void*>self.device and not memcmp(&cached.layout, layout, sizeof(TensorLayout)):
        return readdress(self, cached.data)
    encode(self)
    cached.device = <void*>self.device
    memcpy(&cached.layout, layout, sizeof(TensorLayout))
    memcpy(cached.data, self.data, MAP_BYTES)
    return 0


cdef int encode(TensorMap self) except -1:
    cdef TensorLayout* layout = &self.layout
    cdef uint32_t[MAX_RANK] box
    cdef uint32_t[MAX_RANK] steps
    cdef int[MAX_RANK] lower
    cdef int[MAX_RANK] upper
    cdef CUcontext saved
    cdef CUresult code
    cdef int axis
    check_layout(layout, self.device)
    for axis in range(MAX_RANK):
        box[axis], steps[axis] = layout.box[axis], layout.element_strides[axis]
        lower[axis], upper[axis] = layout.lower[axis], layout.upper[axis]
    enter(self.device, &saved)
    if layout.is_im2col:
        code = self.device.api.cuTensorMapEncodeIm2col(
            <CUtensorMap*>self.data, <CUtensorMapDataType>layout.data_type, layout.rank, <void*>layout.address,
            <uint64_t*>layout.extents, <uint64_t*>&layout.strides[1], lower, upper, box[0], box[1], steps,
            <CUtensorMapInterleave>layout.interleave, <CUtensorMapSwizzle>layout.swizzle,
            <CUtensorMapL2promotion>layout.l2_promotion, <CUtensorMapFloatOOBfill>layout.fill)
    else:
        code = self.device.api.cuTensorMapEncodeTiled(
            <CUtensorMap*>self.data, <CUtensorMapDataType>layout.data_type, layout.rank, <void*>layout.address,
            <uint64_t*>layout.extents, <uint64_t*>&layout.strides[1], box, steps,
            <CUtensorMapInterleave>layout.interleave, <CUtensorMapSwizzle>layout.swizzle,
            <CUtensorMapL2promotion>layout.l2_promotion, <CUtensorMapFloatOOBfill>layout.fill)
    leave(self.device, saved)
    return finish(self, code)


cdef inline int finish(TensorMap self, CUresult code) except -1:
    if code:
        self.device.check(code, "Encoding a tensor map")
    if self.device.driver.release <= LAST_DRIVER_TO_OVERREAD and spans_less(&self.layout, SMALL_TENSOR_BYTES):
        (<uint64_t*>self.data)[1] &= ~(1ULL << READ_AHEAD_BIT)
    return 0
