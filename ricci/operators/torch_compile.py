"""How `torch.compile` gets past an operator's Python. Only its tracer imports this."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any

from ricci._base.lazy import imported
from ricci.operators.operator import operators
from ricci.tracing import nests

torch: Any = imported("torch")
_latest = threading.local()


def call_in_graph(key: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """A graph's node cannot give a dict, so the results are put together outside it."""
    results = _flat_call(key, args, keywords)
    return _assembled(_latest_skeleton(), iter(results)) if results else None


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _flat_call(key: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """Dynamo keeps this call whole, and the next stage follows it to the dispatcher's operator."""
    operator = operators[key]()
    assert operator is not None
    leaves: list[Any] = []
    result = operator._call(args, keywords)
    _latest.skeleton = None if result is None else nests.flatten(result, leaves)
    return tuple(leaves)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _latest_skeleton() -> Any:
    """Of the call that Dynamo has just run on fake tensors."""
    return _as_literal(_latest.skeleton)


def _as_literal(skeleton: nests.Skeleton) -> Any:
    return skeleton and (skeleton[0].__name__, skeleton[1], tuple(map(_as_literal, skeleton[2])))


def _assembled(skeleton: Any, leaves: Iterator[Any]) -> Any:
    if skeleton is None:
        return next(leaves)
    kind, keys, parts = skeleton
    items = [_assembled(part, leaves) for part in parts]
    return dict(zip(keys, items, strict=True)) if kind == "dict" else items if kind == "list" else tuple(items)
