from collections.abc import Collection, Sequence
from typing import Any, final

from ricci._core.device.device import Device
from ricci.tracing.steps import Regions, Step, Use

@final
class Plan:
    def __new__(
        cls,
        device: Device,
        steps: list[Step],
        regions: Regions,
        labels: list[str],
        fixed: list[tuple[Any, Use]],
        scratch_bytes: int,
        changed: Collection[int] = ...,
    ) -> Plan: ...
    @property
    def device(self) -> Device: ...
    @property
    def scratch_bytes(self) -> int: ...
    @property
    def uses_variables(self) -> bool: ...
    def run(self, buffers: list[Any], given: Sequence[Any] = ...) -> None: ...
