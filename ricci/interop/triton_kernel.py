"""`from_triton`. Triton is never imported: its compiled kernel is read as plain data."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field, replace
from typing import Any

from ricci._base.lazy import imported
from ricci._base.values import flag
from ricci._base.wording import describe
from ricci._core.device.device import Device
from ricci._core.launch.convention import Convention
from ricci._core.launch.library import Function
from ricci.errors import ArgumentError
from ricci.interop import triton_arguments
from ricci.interop.triton_arguments import Argument, Expander, Path, Specialization
from ricci.ptx import source as sources
from ricci.ptx.effects import Analysis
from ricci.ptx.image import Entry, Image
from ricci.runtime import params
from ricci.runtime.code import Code
from ricci.runtime.kernel import Kernel
from ricci.runtime.param_types import narrow_writes
from ricci.runtime.params import Param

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


def from_triton(function: Any, *, replay: bool = False) -> Any:
    """Launches a Triton function, or a kernel that Triton has compiled, through Ricci.

    Parameters
    ----------
    function : a `@triton.jit` function, or a `triton.compiler.CompiledKernel`
        A function may be wrapped in `triton.autotune` and `triton.heuristics`. A compiled kernel is what
        `fn[grid](...)`, `fn.warmup(...)` or `triton.compile(...)` returns.
    replay : bool
        Launches a function through cached graphs. For a compiled kernel, use `configure(replay=True)`.

    Returns
    -------
    callable or Kernel
        For a function, an object that is called as the function was. Triton still compiles and tunes it.
        For a compiled kernel, a `Kernel`. Launch that as `kernel[grid](*args)`, with the arguments that are not
        `constexpr`; each launch checks them against what Triton specialized for.

    Raises
    ------
    ArgumentError
        The kernel was compiled from IR or for another vendor's GPU, or takes a type that Ricci cannot pass.
    """
    replay = flag(replay, "from_triton: replay")
    if type(function).__module__ == "ricci.interop.triton_dispatch":
        function = getattr(function, "__wrapped__", function)
    if isinstance(function, getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", ())):
        return imported("ricci.interop.triton_dispatch").TritonFunction(function, replay)
    if hasattr(function, "result") and not hasattr(function, "asm"):
        function = function.result()  # a compilation in the background
    if not all(hasattr(function, name) for name in ("asm", "metadata", "src")):
        raise ArgumentError(
            f"from_triton takes a @triton.jit function or a CompiledKernel; got {describe(function)}. Pass the "
            "decorated function, or what fn[grid](...), fn.warmup(..., grid=grid) or triton.compile(...) returns."
        )
    if replay:
        raise ArgumentError("from_triton: replay= is for a function. Use kernel.configure(grid, replay=True).")
    return _make_kernel(_describe(function))


def _describe(compiled: Any) -> _Description:
    if "cubin" not in compiled.asm or "ptx" not in compiled.asm:
        raise ArgumentError("from_triton: this kernel has no cubin and PTX. Compile it for an NVIDIA GPU.")
    if not hasattr(getattr(compiled.src, "fn", None), "params"):
        raise ArgumentError(
            "from_triton: this kernel was compiled from IR, which does not say what it was specialized for. "
            "Compile the @triton.jit function, or use ricci.load(compiled.asm['cubin'])."
        )
    try:
        return _read_description(compiled)
    except AttributeError as error:
        raise ArgumentError(f"from_triton cannot read this kernel: {error}. Use Triton 3.4 or newer.") from None


def _read_description(compiled: Any) -> _Description:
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
    image, entry, arguments = _read_interface(description, counts_constexpr=False)
    flat, labels = _parameters(description, arguments)
    # Few Triton kernels say tl.const, so the PTX must show which pointers are inputs.
    flat = narrow_writes(flat, Analysis(image), description.name, trusts_pointers=False)
    shown = [argument.shown for argument in arguments]
    convention = Convention(
        description.name,
        shown,
        [argument.expander for argument in arguments],
        len(flat),
        scratch=description.scratch,
        shared=description.shared,
        cluster=description.cluster,
        cooperative=description.cooperative,
        pdl=description.pdl,
    )
    return _assemble(description, entry, shown, flat, labels, convention)


def flat_kernel(compiled: Any) -> tuple[TritonKernel, list[tuple[Path, Expander | None]]]:
    """A kernel that takes one value for each parameter, and where in a jit function's arguments those come from.

    Like Triton's launcher, it takes any dtype for a pointer, and leaves autograd's version counters alone.
    """
    description = _describe(compiled)
    _, entry, arguments = _read_interface(description, counts_constexpr=True)
    flat, labels = _parameters(description, arguments)
    flat = [replace(each, _written=False, _may_write=False) for each in flat]
    flat = [replace(each, dtype=None) if each._kind == "pointer" else each for each in flat]
    leaves = [leaf for each in arguments for leaf in each.leaves]
    return _assemble(description, entry, flat, flat, labels, None), leaves


def _read_interface(description: _Description, counts_constexpr: bool) -> tuple[Image, Entry, list[Argument]]:
    name = description.name
    image, _ = sources.read(description.ptx)
    entry = (image.entries or {}).get(name)
    if entry is None:
        raise ArgumentError(f"from_triton: the PTX has no kernel {name!r}. Compile it again.")
    sizes = [parameter.size for parameter in entry.parameters]
    for flags in _DESCRIPTOR_FLAGS:
        arguments = triton_arguments.plan(name, description.specialization, flags, counts_constexpr)
        expected = [param.size for param in _parameters(description, arguments)[0]]
        if expected == sizes:
            return image, replace(entry, required_block=(description.threads, 1, 1)), arguments
    raise ArgumentError(
        f"from_triton: {name} has parameters of {sizes} bytes, but its signature implies {expected}. "
        "Compile it without instrumentation, with Triton 3.4 to 3.9."
    )


def _parameters(description: _Description, arguments: list[Argument]) -> tuple[list[Param], list[str]]:
    """The binary's parameters, and their labels."""
    slots = [slot for argument in arguments for slot in argument.slots]
    slots += [(params.pointer(None, False), f"{description.name}, scratch memory")] * len(description.scratch)
    return [param for param, _ in slots], [label for _, label in slots]


def _assemble(
    description: _Description,
    entry: Entry,
    shown: list[Param],
    flat: list[Param],
    labels: list[str],
    convention: Convention | None,
) -> TritonKernel:
    kernel = TritonKernel._assemble(entry, shown, flat, labels, convention)
    kernel._description, kernel._codes = description, {}
    return kernel
