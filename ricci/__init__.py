"""Fast, checked GPU kernel launches from Python.

Importing this package starts no CUDA, and imports neither NumPy nor any framework.
"""

# The underscores keep these out of an editor's completions.
import importlib.util as _importlib_util
import os.path as _path
import typing as _typing

if _importlib_util.find_spec("ricci._driver") is None:
    _checkout = _path.dirname(_path.dirname(_path.abspath(__file__)))
    raise ImportError(
        f"Ricci's compiled core is not built for this Python in {_checkout}. Build it with "
        f"`python -m pip install -e {_checkout}` or `make run`. If you installed Ricci already, "
        "leave this directory, which hides the installed copy."
    )

from ricci._base.lazy import imported as _imported
from ricci._core.device.device import Device, device, devices, synchronize
from ricci._core.device.device import register_reference_driver as _register_reference_driver
from ricci._core.device.stream import Event, Stream
from ricci._core.launch.batch import Batch
from ricci._core.launch.graph import Graph
from ricci._core.launch.launcher import Launcher
from ricci._core.launch.tensor_map import TensorMap, create_tensor_map
from ricci._core.memory.views import strided
from ricci._version import __version__ as __version__
from ricci.errors import (
    ArgumentError,
    CompileError,
    CompileWarning,
    CudaError,
    DriverNotFound,
    HazardError,
    PtxError,
    RicciError,
)

if _typing.TYPE_CHECKING:
    from ricci import lang as lang
    from ricci import templates as templates
    from ricci.interop.triton_kernel import from_triton
    from ricci.interop.triton_patch import patch_triton
    from ricci.metrics.ring import MetricRing
    from ricci.operators.operator import op
    from ricci.profiler.benchmark import benchmark
    from ricci.profiler.profile import profile
    from ricci.reference.sanitizer import sanitize
    from ricci.runtime.capture import capture
    from ricci.runtime.compiler.frontend import compile, link
    from ricci.runtime.kernel import Kernel
    from ricci.runtime.memory import Array, array, empty, pinned, zeros
    from ricci.runtime.module import Module, load
    from ricci.runtime.structs import pack
    from ricci.runtime.texture import Texture
    from ricci.tuning.tuned import tune

__all__ = [
    "ArgumentError",
    "Array",
    "Batch",
    "CompileError",
    "CompileWarning",
    "CudaError",
    "Device",
    "DriverNotFound",
    "Event",
    "Graph",
    "HazardError",
    "Kernel",
    "Launcher",
    "MetricRing",
    "Module",
    "PtxError",
    "RicciError",
    "Stream",
    "TensorMap",
    "Texture",
    "array",
    "benchmark",
    "capture",
    "compile",
    "create_tensor_map",
    "device",
    "devices",
    "empty",
    "from_triton",
    "link",
    "load",
    "op",
    "pack",
    "patch_triton",
    "pinned",
    "profile",
    "sanitize",
    "strided",
    "synchronize",
    "tune",
    "zeros",
]

_register_reference_driver("ricci.reference.driver.table")

# These are imported on first use, so that a command starts quickly. Each name maps to its module.
_SUBPACKAGES = ("lang", "templates")
_LAZY_NAMES = {
    **dict.fromkeys(("Array", "array", "empty", "pinned", "zeros"), "runtime.memory"),
    **dict.fromkeys(("Module", "load"), "runtime.module"),
    "Kernel": "runtime.kernel",
    "MetricRing": "metrics.ring",
    "Texture": "runtime.texture",
    "benchmark": "profiler.benchmark",
    **dict.fromkeys(("compile", "link"), "runtime.compiler.frontend"),
    "capture": "runtime.capture",
    "from_triton": "interop.triton_kernel",
    "op": "operators.operator",
    "tune": "tuning.tuned",
    "pack": "runtime.structs",
    "patch_triton": "interop.triton_patch",
    "profile": "profiler.profile",
    "sanitize": "reference.sanitizer",
}


# Hidden from type checkers, which would otherwise accept any misspelt name.
if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBPACKAGES:
            return _imported(f"ricci.{name}")
        if name not in _LAZY_NAMES:
            raise AttributeError(f"module 'ricci' has no attribute {name!r}")
        return globals().setdefault(name, getattr(_imported(f"ricci.{_LAZY_NAMES[name]}"), name))


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES, *(name for name in globals() if name.startswith("__"))]
