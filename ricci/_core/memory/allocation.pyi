from typing import final

from ricci._core.device.device import Device

@final
class Allocation:
    @property
    def nbytes(self) -> int: ...

def allocate(device: Device, nbytes: int) -> Allocation: ...
def allocate_pinned(device: Device, nbytes: int, write_combined: bool) -> Allocation: ...
