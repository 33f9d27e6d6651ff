from collections.abc import Callable
from typing import Any, final

from typing_extensions import Self

from ricci._device import Device
from ricci.runtime.memory import Array

@final
class Shelf:
    def __new__(
        cls, device: Device, kind: type[Array], forms: list[tuple[Any, ...]], check: Callable[[], None] | None
    ) -> Self: ...
    @property
    def was_captured(self) -> bool: ...
    def take(self) -> list[Array]: ...
    def inherit(self, donor: object, dtype: Any) -> Array: ...
    def clear(self) -> None: ...

def wait_for_stream(device: Device) -> None: ...
