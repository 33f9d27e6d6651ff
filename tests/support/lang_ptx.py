"""Runs programs as PTX, on any device, against the NumPy back end."""

import contextlib
from unittest import mock

import numpy as np
from ml_dtypes import bfloat16

import ricci.lang
from ricci.lang.gpu import executable, machine
from support.lang import each, on_host

DTYPES = {"f32": "float32", "bf16": bfloat16, "i32": "int32", "bool": "bool"}
DTYPES |= {"f16": "float16", "i64": "int64", "i8": "int8", "u8": "uint8"}


def normal(*shape, dtype="f32", seed=0):
    values = np.random.default_rng([seed, *shape]).normal(size=shape)
    values = values > 0 if dtype == "bool" else np.int64(values * 50) if dtype[0] in "iu" else values
    return np.asarray(values).astype(DTYPES[dtype])


def indices(limit, *shape):
    return np.asarray(np.random.default_rng([limit, *shape]).integers(limit, size=shape), "int32")


@contextlib.contextmanager
def compiling_for(**changes):
    """Another machine than the device is. With few SMs, small sizes take the ways of large ones."""
    real = machine.of_device
    with mock.patch.object(machine, "of_device", lambda *args: real(*args)._replace(**changes)):
        yield


@contextlib.contextmanager
def separate_buffers():
    """In place of the arena, so that a memory checker sees each one's ends. They start as NaN."""

    def buffers(self, arena):
        arrays = [ricci.empty(nbytes, "uint8").fill(255) for _, nbytes in self.plan.scratch]
        return arrays + [arrays[at][offset:] for at, offset in self.windows]

    with mock.patch.object(executable.Executable, "buffers", buffers):
        yield


def plan_of(function):
    """That of the latest call."""
    return function._caller.recent[-1].executable.plan


def kinds_of(function):
    plan = plan_of(function)
    return [plan.kernels[x.kernel].name.rpartition("_")[0] if x.kind == "kernel" else x.kind for x in plan.launches]


def assert_near(got, want, tolerance):
    """Relative to the largest element, which is how the error of a sum goes."""

    def compare(a, b):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype.kind in "iub":
            return np.testing.assert_array_equal(a, b)
        a, b = a.astype("f8"), b.astype("f8")
        np.testing.assert_allclose(a, b, 0, tolerance * np.abs(b[np.isfinite(b)]).max(initial=1e-3))

    each(compare, got, want)


def compare(source, *args, tolerance=2e-6, name="f", dims=None, **options):
    """Gives the function, for a look at its plan."""
    function = ricci.lang.loads(source, backend="ptx", **options)[name]
    want = on_host(ricci.lang.loads(source, backend="numpy")[name](*args, dims=dims))
    with separate_buffers():
        assert_near(on_host(function(*args, dims=dims)), want, tolerance)
    assert_near(on_host(function(*args, dims=dims)), want, tolerance)
    return function


WAYS = {"tf32": ("f32", True, 1e-3), "exact": ("f32", False, 3e-6), "bf16": ("bf16", True, 1e-2)}


def product(rows, columns, depth, way, turned="", batch=(), after="a @ b"):
    """Checks a product whose operands named in `turned` are stored transposed. `after` may also use a row `c`."""
    dtype, tf32, tolerance = ("f16", True, 2e-3) if way == "f16" else WAYS[way]
    shapes = {"a": [rows, depth], "b": [depth, columns]}
    given = {name: [*batch, *shape[:: -1 if name in turned else 1]] for name, shape in shapes.items()}
    body = "".join(f"let {name} = transpose({name}); " for name in turned) + after
    parameters = f"a: {dtype}{given['a']}, b: {dtype}{given['b']}, c: {dtype}[{columns}]"
    source = f"fn f({parameters}) -> {dtype}{[*batch, rows, columns]} {{ {body} }}"
    arrays = [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate((*given.values(), [columns]))]
    return compare(source, *arrays, tolerance=tolerance, tf32=tf32)
