from collections.abc import Callable, Sequence
from typing import Any

from ricci.runtime.kernel import Kernel

class VariantBase:
    def __init__(
        self,
        kernel: Kernel,
        leaves: Sequence[tuple[tuple[int, ...], Callable[[Any], list[object]] | None]],
        hidden: int,
        options: dict[str, Any],
        needs_python: bool,
    ) -> None: ...
    @property
    def kernel(self) -> Kernel: ...
    def run(self, grid: Sequence[int], replays: bool, *arguments: object) -> None: ...
    def _submit(self, values: list[Any], blocks: tuple[int, int, int], replays: bool) -> None: ...
