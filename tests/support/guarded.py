"""Views of device arrays, surrounded by elements that a kernel must leave alone."""

import numpy as np

import ricci
from ricci.dtypes import to_numpy

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def random(dtype, shape, seed=0):
    """Normal floats, or integers from the whole range."""
    rng = np.random.default_rng(seed)
    if dtype in FLOATS:
        return rng.standard_normal(shape).astype(to_numpy(dtype))
    if dtype == "bool":
        return rng.random(shape) < 0.5
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def assert_same(actual, expected):
    """The same bits, except that any NaN will do for another."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits, both_nan = f"u{actual.itemsize}", (actual != actual) & (expected != expected)
    np.testing.assert_array_equal(actual.view(bits)[~both_nan], expected.view(bits)[~both_nan])


class Guarded:
    """`values` on the device, `offset` elements past an aligned address."""

    def __init__(self, values, offset=0):
        self._inside = slice(32 + offset, 32 + offset + len(values))
        self._host = random(values.dtype.name, self._inside.stop + 32, seed=99)
        self._host[self._inside] = values
        self._whole = ricci.array(self._host)
        self.array = self._whole[self._inside]

    def read(self):
        """The values now. Checks the guards."""
        now = self._whole.numpy()
        self._host[self._inside] = now[self._inside]
        assert now.tobytes() == self._host.tobytes()
        return now[self._inside]


class _GpuView:
    def __init__(self, array, model, offset):
        self.base, self.dtype = array, model.dtype
        layout = {"shape": model.shape, "strides": model.strides, "data": (array.ptr + offset, False)}
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | layout


def view(array, select):
    """What `select` makes of a NumPy array, for an `Array` on any device."""
    if array.device.is_reference:
        return select(np.asarray(array))
    model = np.empty(array.shape, array.dtype)
    return _GpuView(array, select(model), select(model).ctypes.data - model.ctypes.data)
