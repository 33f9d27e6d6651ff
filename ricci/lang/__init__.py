"""A small tensor language, in which shape bugs are compile errors and gradients are a compiler pass."""

from ricci.errors import CompileError
from ricci.lang.calls.module import Function, Module, load, loads
from ricci.lang.checkpoints import restore, save

__all__ = ["CompileError", "Function", "Module", "load", "loads", "restore", "save"]


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
