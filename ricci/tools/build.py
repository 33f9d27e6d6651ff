"""`ricci build`: compiles CUDA C++ into a bundle."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ricci._base import console
from ricci._base.wording import counted, printable
from ricci._core.device.device import Device, device
from ricci.errors import ArgumentError, CompileError, NameNotFound
from ricci.ptx import linking
from ricci.runtime import bundle as bundles
from ricci.runtime.bundle import Bundle
from ricci.runtime.compiler import request
from ricci.runtime.compiler.compiled import Buildable, bundle_of, instantiation
from ricci.runtime.compiler.frontend import COMPILERS, parts_of
from ricci.runtime.compiler.linked_program import LinkedProgram, Part
from ricci.runtime.kernel_names import KernelNames

__all__: list[str] = []

_COMPILED_ALREADY = (".ptx", ".cubin", ".fatbin", ".ricci")


def run(
    files: Sequence[Path],
    output: Path | None,
    archs: Sequence[str],
    kernels: Sequence[str],
    compiler: str,
    options: Sequence[str],
) -> int:
    """`archs` may each list several, with commas between them."""
    path = bundles.require_path(output or files[0].with_suffix(".ricci").name)
    if any(path.exists() and each.exists() and os.path.samefile(path, each) for each in files):
        raise ArgumentError(f"The bundle would replace its input, {path}. Name another file with -o.")
    targets = request.architectures([arch.strip() for each in archs for arch in each.split(",")] or None)
    # With its targets given, a build is the same on any machine, whatever state its driver is in.
    on = device("cpu") if targets else device()
    try:
        program = _program(files, targets, compiler, options, on)
        bundle = bundle_of(program, list(filter(None, map(instantiation, kernels))))
    except CompileError as error:
        raise CompileError(str(error).replace("compiler='nvcc'", "--compiler nvcc", 1), error.log) from None
    _check(bundle, kernels, files[0], program)
    bundles.write(path, bundle)
    if bundle.log:
        console.print_error(bundle.log)
    count = counted(len(bundle.variants[0].image.entries or ()), "kernel")
    console.print_result(printable(f"{path}: {count} for {', '.join(each.target for each in bundle.variants)}"))
    return 0


def _program(files: Sequence[Path], archs: list[str], compiler: str, options: Sequence[str], on: Device) -> Buildable:
    parts = []
    for file in files:
        if file.suffix in _COMPILED_ALREADY:
            parts += parts_of(file)
            continue
        program = COMPILERS[compiler](request.read(file, options, ()), archs, on)
        if len(files) == 1 and not program.is_relocatable:
            return program
        parts.append(Part(str(file), program.relocatable(on)))
    return LinkedProgram(parts, on, archs)


def _check(bundle: Bundle, kernels: Sequence[str], file: Path, program: Buildable) -> None:
    """Refuses a bundle that would fail only on its users' machines."""
    for variant in bundle.variants:
        if missing := linking.missing(variant.image):
            raise linking.missing_error(missing, str(file))
        names = KernelNames(variant.image.entries or ())
        for name in kernels:
            if instantiation(name) not in variant.names and not names.matching(name):
                raise NameNotFound(f"--kernel names {name!r}, which is no kernel here. A template needs its arguments.")
        if not names.readable and program.kernel_names:
            raise ArgumentError(
                f'There is no kernel to save. Name the instantiations, as in --kernel "{program.kernel_names[0]}<...>".'
            )
