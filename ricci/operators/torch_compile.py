"""How `torch.compile` gets past an operator's Python. Only its tracer imports this."""

from __future__ import annotations

from typing import Any

from ricci._base.lazy import imported
from ricci.operators.operator import operators

torch: Any = imported("torch")


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_in_graph(key: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Dynamo keeps this call whole, and the next stage follows it to the dispatcher's operator."""
    operator = operators[key]()
    assert operator is not None
    return operator._call(args, keywords)
