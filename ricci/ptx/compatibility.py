"""Explains why code does not suit a driver or a GPU."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ricci.errors import CudaError, PtxError
from ricci.ptx import isa, text
from ricci.ptx.image import Image

_UNSUPPORTED_VERSION = 222
_LINE_IN_LOG = re.compile(r"line (\d{1,9})")


def with_source_name(error: PtxError, name: str) -> PtxError:
    return PtxError(f"{name}: {error}", error.code, error.name, error.log or str(error))


def architecture_error(image: Image, gpu: str, capability: isa.Version) -> PtxError | None:
    """The error for code that the GPU cannot run, or None if it can."""
    targets = image.ptx_targets + image.cubin_targets
    if (
        not targets
        or any(isa.runs_on(target, capability) for target in image.ptx_targets)
        or any(isa.runs_on(target, capability, machine_code=True) for target in image.cubin_targets)
    ):
        return None
    own = isa.target_name(capability)
    return PtxError(
        f"this {image.format} is for {', '.join(dict.fromkeys(targets))}, but {gpu} is {own}. "
        f"Compile it again with -arch={own}.",
        209,
        "CUDA_ERROR_NO_BINARY_FOR_GPU",
    )


def capability_of(target: str) -> isa.Version:
    return divmod(int(re.sub(r"\D", "", target)[:9] or 0), 10)


def newness(target: str) -> tuple[isa.Version, bool, bool]:
    """Orders targets by the features that they have."""
    return capability_of(target), target.endswith("a"), target.endswith("f")


def best_target(targets: Sequence[str], capability: isa.Version) -> int:
    """The position of the newest target that this GPU can run, or 0 if there is none."""
    usable = [at for at, each in enumerate(targets) if isa.runs_on(each, capability)]
    return max(usable, key=lambda at: newness(targets[at]), default=0)


def too_old_for_target(image: Image) -> str | None:
    first = isa.minimum_version(image.ptx_targets[0]) if image.format == "PTX" else None
    if not (image.version and first and image.version < first):
        return None
    return (
        f"it is PTX ISA {isa.dotted(image.version)}, but its target {image.ptx_targets[0]} needs "
        f"{isa.dotted(first)} or newer. Raise .version or lower .target."
    )


def load_error(image: Image, name: str, cuda: isa.Version, failure: CudaError, log: str) -> PtxError:
    """The error for code that the driver, which supports the release `cuda`, has refused."""
    newest = isa.newest_version(cuda)
    if image.version and failure.code == _UNSUPPORTED_VERSION and image.version > newest:
        reason = (
            f"it is PTX ISA {isa.dotted(image.version)}, but this driver (CUDA {isa.dotted(cuda)}) accepts up to "
            f"{isa.dotted(newest)}. Update to {isa.requirement(image.version)}, compile with CUDA "
            f"{isa.dotted(cuda)} or older, or load a cubin."
        )
    elif too_old := too_old_for_target(image):
        reason = too_old
    elif image.format == "PTX":
        reason = f"the driver cannot compile it ({failure.name}). Correct the PTX."
    else:
        reason = (
            f"the driver (CUDA {isa.dotted(cuda)}) refuses this {image.format} ({failure.name}). "
            "Build it again for this GPU, with a toolkit no newer than the driver."
        )
    lines = [f"{name}: {reason}", log.strip()]
    if image.format == "PTX":
        source = image.data.decode("ascii")
        numbers = list(dict.fromkeys(_LINE_IN_LOG.findall(log)))[:5]
        lines += [text.quote_line(source, int(number)) for number in numbers]
    return PtxError("\n".join(filter(None, lines)), failure.code, failure.name, log)
