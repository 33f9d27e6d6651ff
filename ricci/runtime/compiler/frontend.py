"""`compile` and `link`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Literal

from ricci._base.wording import describe
from ricci._core.device.device import device
from ricci.errors import ArgumentError
from ricci.ptx.source import Source
from ricci.runtime.compiler import request
from ricci.runtime.compiler.base_program import BaseProgram
from ricci.runtime.compiler.compiled import CompiledModule, module_of
from ricci.runtime.compiler.linked_program import LinkedProgram, Part
from ricci.runtime.compiler.nvcc_program import NvccProgram
from ricci.runtime.compiler.program import Program
from ricci.runtime.module import Module, read_bundle

COMPILERS: dict[str, type[BaseProgram]] = {"nvrtc": Program, "nvcc": NvccProgram}


def compile(
    source: str | os.PathLike[str],
    *,
    options: Iterable[str] = (),
    include: Iterable[str | os.PathLike[str]] = (),
    arch: str | Sequence[str] | None = None,
    compiler: Literal["nvrtc", "nvcc"] = "nvrtc",
) -> Module:
    """Compiles CUDA C++. Results are cached on disk.

    Parameters
    ----------
    source : str or path
        The code itself, or a file that holds it.
    options : list of str
        The compiler's options, such as `-DN=4` or `--use_fast_math`.
    include : list of paths
        Directories to search for headers.
    arch : str or list of str, optional
        Such as `sm_90a`. By default, the current device's target. Of several, the module runs the one that suits
        the current device best, and `module.save` writes them all.
    compiler : {"nvrtc", "nvcc"}
        NVRTC is quicker, but only nvcc takes a file with host code or host headers.

    Returns
    -------
    Module
        Looking up a name such as `"norm<float, 256>"` in it instantiates that template.

    Raises
    ------
    CompileError
        The code does not compile, or the compiler is not installed. `log` has the compiler's output.
    ArgumentError
        A file, an option or the target is wrong.

    Warns
    -----
    CompileWarning
        The compiler gave warnings, now or when the cache was filled.
    """
    if not isinstance(compiler, str) or compiler not in COMPILERS:
        raise ArgumentError(f"compiler is 'nvrtc' or 'nvcc'; got {describe(compiler)}.")
    asked = request.read(source, options, include)
    program = COMPILERS[compiler](asked, request.architectures(arch), device())
    module = module_of(program, asked.name)
    for other in program.archs:  # a mistake that only one target shows is reported now
        if other != program.arch:
            module._note(program.build(arch=other, with_cubin=False).log)
    return module


def link(*modules: Module | Source) -> Module:
    """Makes one module of several that use each other's functions and variables.

    Parameters
    ----------
    *modules : Module, or whatever `ricci.load` takes
        They stay as they are. The result has its own copy of each variable, with its initial value.

    Returns
    -------
    Module

    Raises
    ------
    PtxError
        A symbol is missing, is defined twice, or has different types, or the targets do not go together.
    CompileError
        A module is machine code, and nvJitLink is not installed.
    """
    if not modules:
        raise ArgumentError("ricci.link needs the modules to link. Pass them as ricci.link(a, b).")
    parts = [part for each in modules for part in parts_of(each)]
    shown = "\n\n".join(each.log for each in modules if isinstance(each, Module))
    return module_of(LinkedProgram(parts, device()), " + ".join(each.name for each in parts), shown)


def parts_of(module: Module | Source) -> list[Part]:
    if isinstance(module, list | tuple):
        raise ArgumentError("ricci.link takes the modules one by one. Write ricci.link(*modules).")
    if not isinstance(module, Module):
        bundle, name = read_bundle(module)
        return [Part(name, None, variants=bundle.variants)]
    module._code.require_open()
    if not isinstance(module, CompiledModule):
        return [Part(module._code.name, None, variants=module._bundle().variants)]
    program, expressions = module._program, module._expressions()
    if isinstance(program, LinkedProgram):
        return program.with_instances(expressions)
    return [Part(module._code.name, program.relocatable(device()), tuple(expressions))]
