"""Fast, checked GPU kernel launches from Python.

Importing this package starts no CUDA, and imports neither NumPy nor any framework.
"""

import importlib
import importlib.util
import os
from typing import TYPE_CHECKING, Any

if importlib.util.find_spec("ricci._driver") is None:
    _checkout = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    raise ImportError(
        f"Ricci's compiled core is not built for this Python in {_checkout}. Build it with "
        f"`python -m pip install -e {_checkout}` or `make run`. If you installed Ricci already, "
        "leave this directory, which hides the installed copy."
    )

from ricci._batch import Batch
from ricci._device import Device, device, devices, synchronize
from ricci._graph import Graph
from ricci._launch import Launcher
from ricci._stream import Event, Stream
from ricci._tensor_map import TensorMap, create_tensor_map
from ricci._version import __version__ as __version__
from ricci._views import strided
from ricci.errors import ArgumentError, CompileError, CudaError, DriverNotFound, PtxError, RicciError
from ricci.interop.frontend import compile
from ricci.interop.triton_kernel import from_triton
from ricci.metrics.ring import MetricRing
from ricci.runtime.kernel import Kernel
from ricci.runtime.memory import Array, array, empty, pinned, zeros
from ricci.runtime.module import Module, load
from ricci.runtime.structs import pack

if TYPE_CHECKING:
    from ricci import templates as templates
    from ricci.profiler.benchmark import benchmark
    from ricci.profiler.profile import profile

__all__ = [
    "ArgumentError",
    "Array",
    "Batch",
    "CompileError",
    "CudaError",
    "Device",
    "DriverNotFound",
    "Event",
    "Graph",
    "Kernel",
    "Launcher",
    "MetricRing",
    "Module",
    "PtxError",
    "RicciError",
    "Stream",
    "TensorMap",
    "array",
    "benchmark",
    "compile",
    "create_tensor_map",
    "device",
    "devices",
    "empty",
    "from_triton",
    "load",
    "pack",
    "pinned",
    "profile",
    "strided",
    "synchronize",
    "zeros",
]


def __getattr__(name: str) -> Any:
    if name == "templates":
        return importlib.import_module(f"ricci.{name}")
    if name in ("benchmark", "profile"):
        return getattr(importlib.import_module(f"ricci.profiler.{name}"), name)
    raise AttributeError(f"module 'ricci' has no attribute {name!r}")
