from collections.abc import Sequence
from typing import Any

class Binder:
    def _describe(
        self,
        columns: Sequence[tuple[str, str, int, bool]],
        tile: int,
        threads: int,
        blocks_per_sm: int = 0,
        most_blocks: int = 0,
    ) -> None: ...
    def _blocks(self, n: int) -> int: ...
    def __call__(self, *args: Any, **options: Any) -> None: ...
    def bind(self, *args: Any, **options: Any) -> tuple[Any, ...]: ...

class ClipBinder(Binder): ...
