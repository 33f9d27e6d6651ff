"""What `launcher.explain` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ricci._core.device.device import Device

_PATHS = {
    "direct": "direct: compiled, with no event and no hold",
    "ordered": "ordered: compiled, with the waits and holds that its streams need",
    "general": "general",
}
_SHOWN_BYTES = 32


@dataclass(frozen=True)
class Explanation:
    """What a launch would send, and how.

    Attributes
    ----------
    kernel : str
    grid, block : tuple of 3 ints
    shared : int
        Bytes of dynamic shared memory.
    device : Device
    stream : int
        The `CUstream`; 0 for the default stream.
    parameters : tuple of (str, bytes)
        Each of the binary's parameters, with the bytes that it would get.
    path : str
        "direct" if all is on one stream, "ordered" if the call must wait or hold, and "general" if it is not `fast`.
    reason : str or None
        Why it is not `fast`.
    """

    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared: int
    device: Device
    stream: int
    parameters: tuple[tuple[str, bytes], ...]
    path: Literal["direct", "ordered", "general"]
    reason: str | None

    @property
    def fast(self) -> bool:
        """Whether the call would run no Python of Ricci's."""
        return self.reason is None

    def __str__(self) -> str:
        stream = f"stream {self.stream:#x}" if self.stream else "the default stream"
        lines = [
            f"{self.kernel}: grid {self.grid}, block {self.block}, {self.shared:,} bytes of dynamic shared memory",
            f"On {self.device}, {stream}",
            f"Path {_PATHS[self.path]}" + (f": {self.reason}" if self.reason else ""),
            *(f"  {label.removeprefix(f'{self.kernel}, ')}: {_in_hex(data)}" for label, data in self.parameters),
        ]
        return "\n".join(lines)


def _in_hex(data: bytes) -> str:
    if len(data) <= 8:
        return f"0x{data[::-1].hex()}"
    return data[:_SHOWN_BYTES].hex(" ", -4) + (f" ... ({len(data):,} bytes)" if len(data) > _SHOWN_BYTES else "")
