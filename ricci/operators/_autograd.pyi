from collections.abc import Callable, Sequence
from typing import Any, final

@final
class Methods:
    def __new__(
        cls,
        variant: Any,
        run: Callable[[tuple[Any, ...]], Sequence[Any]],
        zeros: Callable[..., Any],
        blank: list[Any],
        kept_leaves: Sequence[int],
        kept_outputs: Sequence[int],
    ) -> Methods: ...
    def forward(self, context: Any, compute: Callable[..., Sequence[Any]] | None, *leaves: Any) -> tuple[Any, ...]: ...
    def save(self, context: Any, leaves: Sequence[Any], outputs: Sequence[Any]) -> None: ...
    def backward(self, context: Any, *given: Any) -> tuple[Any, ...]: ...

def apply_node(context: Any, *given: Any) -> tuple[Any, ...]: ...
