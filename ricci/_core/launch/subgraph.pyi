from collections.abc import Callable
from typing import final

from ricci._core.device.device import Device

@final
class Subgraph:
    def __new__(cls, device: Device, queue: Callable[[int], object]) -> Subgraph: ...
    @property
    def device(self) -> Device: ...
