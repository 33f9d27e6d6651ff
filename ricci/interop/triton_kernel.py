"""`from_triton`. Triton is never imported: its compiled kernel is read as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from ricci._base.wording import describe
from ricci._core.device.device import Device
from ricci._core.launch.convention import Convention
from ricci._core.launch.library import Function
from ricci.errors import ArgumentError
from ricci.interop import triton_arguments
from ricci.interop.triton_arguments import Argument, Specialization
from ricci.ptx import source as sources
from ricci.ptx.effects import Analysis
from ricci.runtime import params
from ricci.runtime.code import Code
from ricci.runtime.kernel import Kernel
from ricci.runtime.param_types import narrow_writes

# Without TMA, a descriptor has one flag in Triton 3.5 and 3.6, none before and two after. The binary tells which.
_DESCRIPTOR_FLAGS = (1, 2, 0)


@dataclass(frozen=True)
class _Description:
    """All that a launch needs of a `CompiledKernel`, in a form that unpickles without Triton."""

    name: str
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    specialization: Specialization
    threads: int
    shared: int
    cluster: tuple[int, int, int] | None
    cooperative: bool
    pdl: bool
    scratch: tuple[tuple[int, int], ...]  # the bytes per block and the alignment of each hidden pointer


class TritonKernel(Kernel):
    """A kernel that Triton compiled."""

    _description: _Description
    _codes: dict[bool, Code]

    def _load(self, on: Device) -> Function:
        takes_cubin = on._driver.runs_machine_code  # a cubin is safer, as Triton's PTX may be newer than the driver
        if takes_cubin not in self._codes:
            image, _ = sources.read(self._description.cubin if takes_cubin else self._description.ptx)
            with on:
                code = Code(image, f"<Triton kernel {self.name}>")
            code.orders_variables = False  # Triton's only ones are the texts of its assertions and prints
            self._codes.setdefault(takes_cubin, code)
        return self._codes[takes_cubin].function(on, self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_kernel, (self._description,)


def from_triton(compiled: Any) -> Kernel:
    """Wraps a kernel that Triton has compiled.

    Parameters
    ----------
    compiled : triton.compiler.CompiledKernel
        What `fn[grid](...)`, `fn.warmup(...)` or `triton.compile(...)` returns.

    Returns
    -------
    Kernel
        Launch it as `kernel[grid](*args)`, with the arguments that are not `constexpr`. Each launch checks them against
        what Triton specialized for.

    Raises
    ------
    ArgumentError
        The kernel was compiled from IR or for another vendor's GPU, or takes a type that Ricci cannot pass.
    """
    if hasattr(compiled, "result") and not hasattr(compiled, "asm"):
        compiled = compiled.result()  # a compilation in the background
    if not all(hasattr(compiled, name) for name in ("asm", "metadata", "src")):
        raise ArgumentError(
            f"from_triton takes a CompiledKernel; got {describe(compiled)}. Pass what fn[grid](...), "
            "fn.warmup(..., grid=grid) or triton.compile(...) returns."
        )
    if "cubin" not in compiled.asm or "ptx" not in compiled.asm:
        raise ArgumentError("from_triton: this kernel has no cubin and PTX. Compile it for an NVIDIA GPU.")
    if not hasattr(getattr(compiled.src, "fn", None), "params"):
        raise ArgumentError(
            "from_triton: this kernel was compiled from IR, which does not say what it was specialized for. "
            "Compile the @triton.jit function, or use ricci.load(compiled.asm['cubin'])."
        )
    try:
        description = _describe(compiled)
    except AttributeError as error:
        raise ArgumentError(f"from_triton cannot read this kernel: {error}. Use Triton 3.4 or newer.") from None
    return _make_kernel(description)


def _describe(compiled: Any) -> _Description:
    metadata = compiled.metadata
    x, y, z = getattr(metadata, "cluster_dims", None) or (metadata.num_ctas, 1, 1)
    scratch = [(metadata.global_scratch_size, metadata.global_scratch_align)]
    if hasattr(metadata, "profile_scratch_size"):
        scratch.append((metadata.profile_scratch_size, metadata.profile_scratch_align))
    return _Description(
        name=metadata.name,
        ptx=compiled.asm["ptx"],
        cubin=bytes(compiled.asm["cubin"]),
        specialization=triton_arguments.read(compiled.src, getattr(metadata, "tensordesc_meta", None)),
        threads=32 * metadata.num_warps,
        shared=metadata.shared,
        cluster=(x, y, z) if x * y * z > 1 else None,
        cooperative=bool(metadata.launch_cooperative_grid),
        pdl=bool(getattr(metadata, "launch_pdl", False)),
        scratch=tuple((size or 0, alignment or 1) for size, alignment in scratch),
    )


def _make_kernel(description: _Description) -> Kernel:
    name = description.name
    image, _ = sources.read(description.ptx)
    entry = (image.entries or {}).get(name)
    if entry is None:
        raise ArgumentError(f"from_triton: the PTX has no kernel {name!r}. Compile it again.")
    arguments = _matching_arguments(description, [parameter.size for parameter in entry.parameters])
    slots = [slot for argument in arguments for slot in argument.slots]
    slots += [(params.pointer(None, False), f"{name}, scratch memory")] * len(description.scratch)
    shown = [argument.shown for argument in arguments]
    convention = Convention(
        name,
        shown,
        [argument.expander for argument in arguments],
        len(slots),
        scratch=description.scratch,
        shared=description.shared,
        cluster=description.cluster,
        cooperative=description.cooperative,
        pdl=description.pdl,
    )
    entry = replace(entry, required_block=(description.threads, 1, 1))
    # Few Triton kernels say tl.const, so the PTX must show which pointers are inputs.
    flat = narrow_writes([slot[0] for slot in slots], Analysis(image), name, trusts_pointers=False)
    kernel = TritonKernel._assemble(entry, shown, flat, [slot[1] for slot in slots], convention)
    kernel._description, kernel._codes = description, {}
    return kernel


def _matching_arguments(description: _Description, sizes: list[int]) -> list[Argument]:
    for flags in _DESCRIPTOR_FLAGS:
        arguments = triton_arguments.plan(description.name, description.specialization, flags)
        expected = [param.size for each in arguments for param, _ in each.slots] + [8] * len(description.scratch)
        if expected == sizes:
            return arguments
    raise ArgumentError(
        f"from_triton: {description.name} has parameters of {sizes} bytes, but its signature implies {expected}. "
        "Compile it without instrumentation, with Triton 3.4 to 3.9."
    )
