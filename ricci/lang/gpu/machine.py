"""What the compiler knows about the GPU that it writes for."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ricci._base.wording import describe
from ricci.errors import ArgumentError
from ricci.ptx import isa

if TYPE_CHECKING:
    from ricci._core.device.device import Device

OLDEST = 80
# The SMs, and the KiB of shared memory for a block, of a typical GPU: an A100, an H100, and an A10 for the rest.
_TYPICAL = {80: (108, 163), 90: (132, 227)}
_OTHER = (72, 99)


class Unsupported(Exception):
    """Says what the GPU back end cannot do."""


class Machine(NamedTuple):
    target: str
    sm_count: int
    shared_bytes: int  # the most for one block
    tf32: bool = True

    @property
    def generation(self) -> int:
        return _generation(self.target)


def _generation(target: str) -> int:
    return int(target.removeprefix("sm_").rstrip("af"))


def of_device(device: Device, tf32: bool) -> Machine:
    if _generation(device.target) < OLDEST:
        raise Unsupported(f"it is {device.target}, and the kernels need sm_{OLDEST}")
    # Later GPUs run the PTX of sm_90, which every driver that knows them can read.
    generation = min(_generation(device.target), 90)
    target = "sm_90a" if device.target == "sm_90" else f"sm_{generation}"
    return Machine(target, device.sm_count, device.attribute("max_shared_memory_per_block_optin"), tf32)


def of_target(target: str, tf32: bool) -> Machine:
    if not target.startswith("sm_") or not isa.minimum_version(target) or _generation(target) < OLDEST:
        raise ArgumentError(f"{describe(target)} is not a target of the language. Use sm_80 or newer, such as sm_90a.")
    sm_count, kibibytes = _TYPICAL.get(_generation(target), _OTHER)
    return Machine(target, sm_count, kibibytes << 10, tf32)
