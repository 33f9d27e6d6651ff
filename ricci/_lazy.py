"""Libraries that are imported on first use, and then kept: an import inside a function fails in a finalizer at exit."""

import atexit
import importlib
import sys
from typing import TYPE_CHECKING, Any

__all__ = ["ml_dtypes", "np"]


class _Library:
    def __init__(self, name: str) -> None:
        self._name, self._module = name, sys.modules.get(name)
        atexit.register(self._keep)

    def _keep(self) -> None:
        """Others may have imported it, and `sys.modules` is emptied before the last finalizers run."""
        self._module = self._module or sys.modules.get(self._name)

    def __getattr__(self, name: str) -> Any:
        if self._module is None:
            self._module = importlib.import_module(self._name)
        return vars(self).setdefault(name, getattr(self._module, name))


if TYPE_CHECKING:
    import ml_dtypes
    import numpy as np
else:
    ml_dtypes, np = _Library("ml_dtypes"), _Library("numpy")
