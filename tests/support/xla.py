"""Plays XLA's CUDA platform for an operator that JAX has traced, with xla.c."""

import ctypes
from unittest import mock

import jax

from ricci.operators import _handler, jax_operators

_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
HANDLERS = {
    "ricci_operator": _open_capsule(_handler.ON_GPU, None),
    "ricci_operator_in_graph": _open_capsule(_handler.ON_GPU_OR_IN_GRAPH, None),
}


def traced(function, gpus, *args):
    """The handler and the site of the function's one operator, had JAX been on these GPUs."""
    with mock.patch.object(jax_operators, "_devices", lambda arrays: gpus):
        program = jax.make_jaxpr(function)(*args).jaxpr
    while program.eqns[-1].primitive.name != "ffi_call":
        program = program.eqns[-1].params["call_jaxpr"].jaxpr
    call = program.eqns[-1].params
    return HANDLERS[call["target_name"]], int(dict(call["attributes"])["site"])


def request(handler, site, gpu, stream, inputs, outputs, times=1):
    """xla.c's, for Ricci's arrays."""
    buffers = (ctypes.c_size_t * 16)(*(each.ptr for each in (*inputs, *outputs)))
    words = (ctypes.c_int64 * 8)(
        handler, site, gpu, stream, len(inputs), len(outputs), times, ctypes.addressof(buffers)
    )
    words.buffers = buffers
    return words
