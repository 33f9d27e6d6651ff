"""Expands the usual tensor descriptor in C: one of a contiguous PyTorch tensor. It only accepts."""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcmp

from ricci._core.launch.integers cimport int_value, is_int
from ricci._core.launch.tensor_layout cimport MAX_RANK
from ricci._core.launch.tensor_map cimport TensorMap, map_at
from ricci._core.memory.dlpack cimport DL_CUDA, item_bytes
from ricci._core.memory.tensors cimport PlainTensor, read_plain_tensor
from ricci._core.memory.views cimport FORM_EXCHANGE, Reader, Readers, all_readers, known_reader

from ricci._core.launch.tensor_map import map_from_start


cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object sequence)
    Py_ssize_t PySequence_Fast_GET_SIZE(object sequence)


cdef enum:
    TFLOAT32 = 11

cdef Readers* readers = all_readers()
# Triton records the hardware's type numbers, three of which differ from the driver's.
cdef dict DRIVER_TYPES = {8: 10, 9: 8, 10: 9}


@cython.final
cdef class Geometry:
    """A shape with its strides, in the forms that a launch needs. Most launches repeat the one before."""

    cdef int64_t[2 * MAX_RANK] axes
    cdef list values  # room for the map, then the shape and the strides
    cdef tuple extents, byte_strides
    cdef TensorMap model  # like the last map, but it keeps no tensor alive


cdef class DescriptorBase:
    """Called with a descriptor, it gives the parameters' values. A subclass's `_read` checks any unusual one."""

    cdef readonly str label
    cdef readonly tuple block
    cdef readonly int flags  # how many of `nan_fill` and `rounds` a kernel without TMA takes
    cdef uint32_t dtype
    cdef int64_t itemsize
    cdef object box, swizzle  # `box` is None without TMA
    cdef int data_type
    cdef bint is_padded
    cdef Py_ssize_t rank
    cdef int64_t[MAX_RANK] block_axes
    cdef Geometry recent

    def __init__(self, str label, uint32_t dtype, tuple block, tma, int flags):
        self.label, self.dtype, self.itemsize, self.block, self.flags = label, dtype, item_bytes(dtype), block, flags
        self.rank = len(block)
        read_axes(block, self.block_axes, self.rank)
        if tma:
            self.box, self.swizzle, self.is_padded = tuple(tma["block_size"]), tma["swizzle"], tma["fp4_padded"]
            self.data_type = DRIVER_TYPES.get(tma["elem_type"], tma["elem_type"])

    @property
    def uses_tma(self):
        return self.box is not None

    def __call__(self, value):
        cdef int64_t[2 * MAX_RANK] axes
        cdef Geometry previous = self.recent, geometry = previous
        cdef PlainTensor tensor
        base, shape, strides = getattr(value, "base", None), None, None
        if base is not None:
            shape, strides = getattr(value, "shape", None), getattr(value, "strides", None)
        if not self.is_usual(base, shape, strides, getattr(value, "block_shape", None), axes, &tensor):
            base, shape, strides = self._read(value)
            geometry = self.new_geometry(shape, strides)
        elif geometry is None or memcmp(geometry.axes, axes, 2 * self.rank * sizeof(int64_t)):
            geometry = self.new_geometry(shape, strides)
            geometry.axes, self.recent = axes, geometry
        cdef bint nan_fill = getattr(value, "padding", None) == "nan"
        cdef bint rounds = getattr(value, "round_f32_to_tf32", False)
        if self.box is None:
            return [base, *geometry.values[1:], *(nan_fill, rounds)[: self.flags], *geometry.values[1:]]
        cdef list values = geometry.values[:]
        cdef int data_type = TFLOAT32 if rounds else self.data_type
        cdef TensorMap made, model = geometry.model
        if (
            model is not None and model.layout.data_type == data_type and model.layout.fill == nan_fill
            and is_like(model, &tensor)
        ):
            made = map_at(model, tensor.address)
            made.array, made.array_address, made.form = base, tensor.address, model.form
        else:
            made = map_from_start(
                base, data_type, geometry.extents, geometry.byte_strides, self.box, self.swizzle, nan_fill, self.label
            )
            if geometry is previous and is_like(made, &tensor):
                geometry.model = map_at(made, tensor.address)
                geometry.model.form = made.form
        values[0] = made
        return values

    cdef Geometry new_geometry(self, object shape, object strides):
        cdef Geometry geometry = Geometry.__new__(Geometry)
        geometry.values = [None, *shape, *strides]
        geometry.extents = (*shape[:-1], 2 * shape[-1]) if self.is_padded else tuple(shape)
        geometry.byte_strides = tuple([stride * self.itemsize for stride in strides])
        return geometry

    cdef bint is_usual(
        self, object base, object shape, object strides, object block, int64_t* axes, PlainTensor* tensor
    ) except -1:
        """If so, `axes` has the shape and then the strides, and `tensor` describes the base."""
        cdef int64_t[MAX_RANK] given_block
        cdef Py_ssize_t axis, rank = self.rank
        cdef int64_t* steps = axes + min(rank, <Py_ssize_t>MAX_RANK)
        cdef double reach = 1, size = 1
        cdef Reader* reader = known_reader(readers, <PyObject*>base)
        if not (
            reader != NULL and reader.form == FORM_EXCHANGE
            and read_plain_tensor(reader.exchange, <PyObject*>base, tensor)
            and tensor.is_contiguous and tensor.dlpack.dtype == self.dtype
            and read_axes(shape, axes, rank) and read_axes(strides, steps, rank)
            and read_axes(block, given_block, rank) and steps[rank - 1] == 1
        ):
            return False
        for axis in range(rank):
            if given_block[axis] != self.block_axes[axis] or not 0 < axes[axis] < 1LL << 31:
                return False
            if axis < rank - 1 and steps[axis] * self.itemsize & 15:
                return False
            reach += <double>(axes[axis] - 1) * steps[axis]
        for axis in range(tensor.dlpack.ndim):
            size *= tensor.dlpack.shape[axis]
        return reach <= size


cdef inline bint is_like(TensorMap model, PlainTensor* tensor) noexcept:
    """Whether the map was made of a contiguous tensor of this shape, on this GPU."""
    return (
        tensor.dlpack.device_type == DL_CUDA and tensor.dlpack.device_id == model.device.index
        and tensor.dlpack.ndim == model.form.ndim
        and not memcmp(tensor.dlpack.shape, model.form.shape, model.form.ndim * sizeof(int64_t))
    )


cdef inline bint read_axes(object values, int64_t* axes, Py_ssize_t rank) except -1:
    cdef int overflow
    cdef Py_ssize_t axis
    if not isinstance(values, (list, tuple)) or PySequence_Fast_GET_SIZE(values) != rank or not 0 < rank <= MAX_RANK:
        return False
    cdef PyObject** items = PySequence_Fast_ITEMS(values)
    for axis in range(rank):
        if not is_int(items[axis]):
            return False
        axes[axis] = int_value(items[axis], &overflow)
        if overflow or not 0 <= axes[axis] < 1LL << 40:
            return False
    return True
