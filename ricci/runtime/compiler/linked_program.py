"""`LinkedProgram`: several pieces of code that are built as one."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ricci._core.device.device import Device
from ricci.errors import CompileError, NameNotFound, PtxError
from ricci.ptx import compatibility, isa, linking, parser
from ricci.ptx.image import Entry, Image
from ricci.runtime.bundle import Variant
from ricci.runtime.compiler import nvjitlink, standard_headers, variables
from ricci.runtime.compiler.base_program import BaseProgram, Build, best_arch

_FIRST_DEFINITION = re.compile(rf"\.visible(?=\s+\.func\s+_Z\d+{standard_headers.FIRST_DEFINITION}v\b)".encode())


class Part(NamedTuple):
    name: str
    source: BaseProgram | None  # None for code that was loaded
    expressions: tuple[str, ...] = ()  # the names that were instantiated before the link
    variants: Sequence[Variant] = ()  # of code that was loaded

    @property
    def targets(self) -> list[str]:
        if self.source is None:
            return [each.target for each in self.variants]
        return [f"sm_{each}" for each in self.source.archs or [self.source.arch]]

    def build(self, known: Mapping[str, Entry] | None, target: str) -> Build:
        """Its code for the GPUs of `target`."""
        best = compatibility.best_target(self.targets, compatibility.capability_of(target))
        if self.source is None:
            return Build(self.variants[best].image, {}, {})
        arch = self.targets[best].removeprefix("sm_")
        return self.source.build(list(dict.fromkeys(self.expressions)), known, arch=arch, with_cubin=False)


class LinkedProgram:
    """It has the interface of a `BaseProgram`, so that a linked module still instantiates templates."""

    def __init__(self, parts: Sequence[Part], on: Device, archs: Sequence[str] = ()) -> None:
        self.parts = list(parts)
        sources = [each.source for each in parts if each.source]
        self.kernel_names = [name for each in sources for name in each.kernel_names]
        self.lone_names = {name for each in sources for name in each.lone_names if self.kernel_names.count(name) == 1}
        self.archs = tuple(archs) or _common_archs(parts)
        self.arch = best_arch(self.archs, on)
        self._driver_version = on._driver.version if on._driver.runs_machine_code else None
        self._gpu = on.target if isa.runs_on(f"sm_{self.arch}", on.compute_capability) else None

    def build(
        self,
        expressions: Sequence[str] = (),
        known: Mapping[str, Entry] | None = None,
        *,
        arch: str | None = None,
        with_cubin: bool | None = None,
    ) -> Build:
        target = f"sm_{arch or self.arch}"
        builds = [each.build(known, target) for each in self.with_instances(expressions)]
        pieces = [(build.image, part.name) for build, part in zip(builds, self.parts, strict=True)]
        as_ptx = [(_with_weak_prelude(image), name) for image, name in pieces if image.format == "PTX"]
        binaries = [(image, name) for image, name in pieces if image.format != "PTX"]
        ptx = linking.join(as_ptx, target, is_complete=not binaries) if as_ptx else ""
        joined = [(parser.parse(ptx), " + ".join(name for _, name in as_ptx))] if as_ptx else []
        if with_cubin is None and self._gpu and target[-1].isdigit():
            target = self._gpu  # machine code for an older target may not run on it
        machine_code = None
        if binaries:
            if self._driver_version is None and not with_cubin:
                raise PtxError(
                    f"{binaries[0][1]} is machine code, and the reference device runs only PTX. Link its PTX instead.",
                    209,
                    "CUDA_ERROR_NO_BINARY_FOR_GPU",
                )
            linking.refuse_doubles([*joined, *binaries])
            image = nvjitlink.load("Linking machine code").link([*joined, *binaries], target)
        else:
            image = joined[0][0]
            if with_cubin:
                machine_code = nvjitlink.load("Making machine code for linked modules").link(joined, target)
            elif with_cubin is None:
                machine_code = self._for_this_gpu(joined, target)
        typed = {symbol: entry for build in builds for symbol, entry in (build.image.entries or {}).items()}
        entries = {symbol: typed.get(symbol, entry) for symbol, entry in (image.entries or {}).items()}
        lowered = {name: symbol for build in builds for name, symbol in build.lowered.items() if name in expressions}
        log = "\n\n".join(filter(None, (each.log for each in builds)))
        return Build(dataclasses.replace(image, entries=entries), lowered, variables.in_image(image), machine_code, log)

    def _for_this_gpu(self, joined: list[tuple[Image, str]], target: str) -> Image | None:
        """None leaves the PTX to the driver, which also explains any fault in it."""
        if (
            self._driver_version
            and self._gpu
            and (linker := nvjitlink.find())
            and linker.version[0] <= self._driver_version[0]
        ):
            with contextlib.suppress(PtxError):  # as from a linker that is older than the PTX or the GPU
                return linker.link(joined, target)
        return None

    def with_instances(self, expressions: Sequence[str]) -> list[Part]:
        """The parts, each with those of these names that are its own."""
        owners = {each: self._owner(each) for each in expressions}
        return [
            part._replace(expressions=(*part.expressions, *(each for each in owners if owners[each] == at)))
            for at, part in enumerate(self.parts)
        ]

    def _owner(self, expression: str) -> int:
        """The first part that defines the name. Those that seem to have it are tried before the others."""
        base = expression.partition("<")[0].rpartition("::")[2]
        compiled = [(base not in each.source.kernel_names, at) for at, each in enumerate(self.parts) if each.source]
        errors = []
        for _, at in sorted(compiled):
            part = self.parts[at]
            try:
                found = part._replace(expressions=(*part.expressions, expression)).build(None, f"sm_{self.arch}")
            except CompileError as error:
                errors.append(error)
                continue
            if found.lowered[expression] in (*(found.image.entries or ()), *found.variables):
                return at
        raise errors[0] if errors else NameNotFound(f"None of the linked sources defines {expression}.")


def _common_archs(parts: Sequence[Part]) -> tuple[str, ...]:
    """Those of the parts' targets whose GPUs can run every part. If there is none, joining them explains why."""
    targets = [each.targets for each in parts]
    listed = list(dict.fromkeys(each for own in targets for each in own))
    listed = [each for each in listed if f"{each}a" not in listed]
    common = [
        each
        for each in listed
        if all(any(isa.runs_on(other, compatibility.capability_of(each)) for other in own) for own in targets)
    ]
    return tuple(each.partition("_")[2] for each in common or listed)


def _with_weak_prelude(image: Image) -> Image:
    """Each module from NVRTC defines the prelude's one function."""
    return dataclasses.replace(image, data=_FIRST_DEFINITION.sub(b".weak", image.data))
