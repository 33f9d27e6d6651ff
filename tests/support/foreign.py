"""Arrays of imaginary frameworks, one for each protocol, over memory that Ricci allocated."""

import ctypes
import types

import numpy as np


class InterfaceArray:
    """Speaks only `__cuda_array_interface__`."""

    def __init__(self, backing, **overrides):
        self.backing = backing
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": backing.shape,
            "typestr": backing.dtype.str,
            "data": (backing.ptr, False),
            **overrides,
        }


class DLPackArray:
    """Speaks only DLPack, and remembers the streams it was asked for."""

    def __init__(self, backing):
        self.backing = backing
        self.streams = []

    def __dlpack_device__(self):
        return self.backing.__dlpack_device__()

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        return self.backing.__dlpack__(stream=-1, max_version=max_version)


class OldDLPackArray(DLPackArray):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(DLTensor))
def _view(array, tensor):
    tensor[0] = array.tensor
    return 0


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_tables = []


def gpu_capsule(address, keeper):
    """A DLPack capsule of one int32 on GPU 0, which holds `keeper`."""
    interface = {"version": 3, "shape": (1,), "typestr": "<i4", "data": (address, False)}
    capsule = np.asarray(types.SimpleNamespace(__array_interface__=interface, keeper=keeper)).__dlpack__()
    _open_capsule(capsule, b"dltensor")[0].device[0] = 2
    return capsule


def exchange_capsule(current_stream):
    """The table of a type whose arrays have a `tensor`."""

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_size_t))
    def work_stream(device_type, index, stream):
        stream[0] = current_stream()
        return 0

    return table_capsule(_view, work_stream)


def table_capsule(view, work_stream):
    """A table of these two C functions."""
    functions = (ctypes.cast(each, ctypes.c_void_p).value for each in (view, work_stream))
    table = (ctypes.c_uint64 * 7)(1 | 3 << 32, 0, 0, 0, 0, *functions)
    _tables.append((table, work_stream, name := b"dlpack_exchange_api"))
    return _new_capsule(ctypes.addressof(table), name, None)


class ExchangeArray:
    """A float32 array with DLPack's C exchange table and a current stream, like a PyTorch tensor."""

    __dlpack_c_exchange_api__ = exchange_capsule(lambda: ExchangeArray.current_stream)
    current_stream = 0

    def __init__(self, backing, shape=None, strides=None, device_type=2):
        self.backing = backing
        self.shape = np.array(backing.shape if shape is None else shape, "int64")
        self.strides = None if strides is None else np.array(strides, "int64")
        self.tensor = DLTensor(
            backing.ptr,
            (device_type, backing.device.index),
            len(self.shape),
            (2, 32, 1, 0),
            self.shape.ctypes.data,
            None if strides is None else self.strides.ctypes.data,
        )
