from collections.abc import Callable, Sequence
from typing import Any, final

from ricci.tracing._plan import Plan

ON_HOST: object
ON_GPU: object
ON_GPU_OR_IN_GRAPH: object

@final
class Site:
    def __new__(
        cls,
        number: int,
        plans: list[Plan],
        given: Sequence[Any],
        inputs: int,
        checks: tuple[Callable[[], None], ...],
        alarm: int,
        function: Callable[[int, int, list[int], list[int]], None] | None,
    ) -> Site: ...
    @property
    def number(self) -> int: ...
    @property
    def may_be_captured(self) -> bool: ...
