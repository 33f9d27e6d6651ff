"""Code loaded on the reference device."""

from __future__ import annotations

from ricci._base.encoding import decode
from ricci.errors import PtxError
from ricci.ptx import binary, compatibility, isa, parser
from ricci.ptx.bodies import Unit
from ricci.ptx.image import Image
from ricci.reference import hardware
from ricci.reference.decoder.layout import NamedRegion
from ricci.reference.decoder.module import LoadedModule
from ricci.reference.linker.kernel import Kernel
from ricci.reference.linker.link import link

LARGEST_CLUSTER = 16
# A larger module has each kernel decoded, and so checked, when it is first used.
_MAX_BYTES_CHECKED_AT_LOAD = 1 << 20
# Each kernel decodes what it calls anew. After so many times the module's length, the rest wait for their first use.
_DECODING_BUDGET_AT_LOAD = 8


class Library:
    def __init__(self, data: bytes, model: hardware.Model = hardware.H100) -> None:
        image = _checked(ptx_in(data, model), model)
        source = image.data.decode("ascii")
        # The usual device has every instruction that it runs, and takes them under any header.
        declared = (image.version, image.ptx_targets[0]) if image.version and model is not hardware.H100 else None
        self.module = LoadedModule(Unit(source), model, declared)
        self.kernels: dict[str, Kernel] = {}
        try:
            self.module.place_all()
            budget = _DECODING_BUDGET_AT_LOAD * len(source) if len(source) <= _MAX_BYTES_CHECKED_AT_LOAD else 0
            for name in self.module.unit.functions:
                if budget > 0 and (kernel := self.kernel(name)):
                    budget -= kernel.linked.source_bytes
        except BaseException:
            self.module.storage.clear()
            raise

    def kernel(self, name: str) -> Kernel | None:
        function = self.module.unit.functions.get(name)
        if function is None or not function.is_kernel or not function.body:
            return None
        if name not in self.kernels:
            self.kernels.setdefault(name, Kernel(self.module, link(self.module, function)))
        return self.kernels[name]

    def variable(self, name: str) -> NamedRegion | None:
        variable = self.module.unit.variables.get(name)
        return self.module.placed.get(variable) if variable else None


def ptx_in(data: bytes, model: hardware.Model) -> Image:
    if data.startswith(binary.ELF_MAGIC):
        raise _no_ptx("a cubin holds a GPU's machine code", "Load the PTX instead (nvcc -ptx)")
    if not data.startswith(binary.FATBIN_MAGIC):
        return parser.parse(decode(data))
    whole, members = binary.open_fatbin(data)
    choices = [each for each in members if each.format == "PTX"]
    if not choices and whole.ptx_targets:
        raise _no_ptx("the PTX in this fatbin is compressed", "Build it with nvcc --no-compress, or load the PTX")
    if not choices:
        raise _no_ptx("this fatbin holds only machine code", "Add PTX with -gencode arch=compute_90,code=compute_90")
    suitable = [each for each in choices if isa.runs_on(each.ptx_targets[0], model.capability)]
    return max(suitable or choices, key=lambda each: each.ptx_targets)


def _no_ptx(reason: str, remedy: str) -> PtxError:
    return PtxError(f"{reason}, and the reference device runs only PTX. {remedy}.", 209, "CUDA_ERROR_NO_BINARY_FOR_GPU")


def _checked(image: Image, model: hardware.Model) -> Image:
    """Refuses what a GPU's driver would."""
    assert image.version is not None
    if error := compatibility.architecture_error(image, "the reference device", model.capability):
        raise error
    target, newest = image.ptx_targets[0], max(isa.RELEASES)
    if image.version > newest or (image.version >= min(isa.RELEASES) and image.version not in isa.RELEASES):
        raise PtxError(
            f"it is PTX ISA {isa.dotted(image.version)}, but the reference device knows the releases up to "
            f"{isa.dotted(newest)}. Update Ricci, or compile with an older CUDA.",
            222,
            "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
        )
    if isa.minimum_version(target) is None:
        raise PtxError(f"{target} is not a PTX target. Use sm_90, or an older one.")
    if reason := compatibility.too_old_for_target(image):
        raise PtxError(reason)
    return image
