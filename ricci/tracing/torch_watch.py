"""Sees PyTorch's own operators run inside a traced function. Only a process that has imported PyTorch imports this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ricci._base.lazy import imported

TorchDispatchMode: Any = imported("torch.utils._python_dispatch").TorchDispatchMode


class Watch(TorchDispatchMode):  # type: ignore[misc]
    """Calls `notice(operator, written, perform)` in place of each, with the tensors that `perform()` will change."""

    def __init__(self, notice: Callable[[Any, list[Any], Callable[[], Any]], Any]) -> None:
        super().__init__()
        self.notice = notice

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, parameters = kwargs or {}, func._schema.arguments
        given = dict(zip([each.name for each in parameters], args, strict=False)) | kwargs
        written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
        tensors = [x for each in written for x in (each if isinstance(each, list) else [each]) if x is not None]
        return self.notice(func, tensors, lambda: func(*args, **kwargs))
