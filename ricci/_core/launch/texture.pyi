from typing import Any, final

from ricci._core.device.device import Device

@final
class TextureHandles: ...

class TextureBase:
    def _create(
        self,
        device: Device,
        data: Any,
        extents: tuple[int, ...],
        format: int,
        channels: int,
        address_mode: int,
        filter_mode: int,
        flags: int,
    ) -> None: ...
    @property
    def device(self) -> Device: ...
