"""`compile`."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ricci.runtime.compiler.compiled import compile_module
from ricci.runtime.module import Module


def compile(
    source: str | os.PathLike[str],
    *,
    options: Iterable[str] = (),
    include: Iterable[str | os.PathLike[str]] = (),
    arch: str | None = None,
) -> Module:
    """Compiles CUDA C++ with NVRTC. Results are cached on disk.

    Parameters
    ----------
    source : str or path
        The code itself, or a file that holds it.
    options : list of str
        NVRTC's options, such as `-DN=4` or `--use_fast_math`.
    include : list of paths
        Directories to search for headers.
    arch : str, optional
        Such as `sm_90a`. By default, the current device's target.

    Returns
    -------
    Module
        Looking up a name such as `"norm<float, 256>"` in it instantiates that template.

    Raises
    ------
    CompileError
        The code does not compile, or NVRTC is not installed. `log` has the compiler's output.
    ArgumentError
        A file, an option or the target is wrong.
    """
    return compile_module(source, options, include, arch)
