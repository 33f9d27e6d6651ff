"""Imports on first use. Unlike an import inside a function, they also work in the last finalizers at exit."""

import atexit
import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ricci.errors import RicciError

__all__ = ["imported", "ml_dtypes", "np"]

_LIBRARIES = ("numpy", "ml_dtypes", "difflib", "platformdirs", "cuda.pathfinder", "cramjam")
_kept: dict[str, ModuleType] = {}


@atexit.register
def _keep_modules() -> None:
    """Keeps the modules that finalizers may need, because `sys.modules` is emptied before the last ones run."""
    _kept.update(each for each in sys.modules.copy().items() if each[0] in _LIBRARIES or each[0].startswith("ricci."))


def imported(name: str) -> ModuleType:
    if name == "ml_dtypes":
        imported("numpy")  # or it would start with NumPy's core, and could deadlock with a thread that imports NumPy
    try:
        return _kept.get(name) or importlib.import_module(name)
    except ImportError:
        if not sys.is_finalizing():
            raise
    raise RicciError(
        f"This call needs {name}, and Python is too far into its exit to import it. "
        "Make such a call once earlier, or make it from an atexit handler."
    )


class _Library:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(imported(self._name), name))


if TYPE_CHECKING:
    import ml_dtypes
    import numpy as np
else:
    ml_dtypes, np = _Library("ml_dtypes"), _Library("numpy")
