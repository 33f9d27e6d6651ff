from collections.abc import Callable, Sequence
from typing import Any, final

@final
class Convention:
    def __new__(
        cls,
        name: str,
        params: Sequence[object],
        expanders: Sequence[Callable[[Any], list[object]] | None],
        width: int,
        *,
        scratch: Sequence[tuple[int, int]] = (),
        shared: int = 0,
        cluster: tuple[int, int, int] | None = None,
        cooperative: bool = False,
        pdl: bool = False,
    ) -> Convention: ...
