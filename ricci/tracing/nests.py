"""Takes nests of tuples, lists and dicts apart, and puts them together again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ricci.errors import ArgumentError

# None for a leaf. Otherwise the container's type, a dict's keys, and the items' own skeletons. It can be hashed.
Skeleton = Any

_MAX_DEPTH = 32


def flatten(value: Any, leaves: list[Any], depth: int = 0) -> Skeleton:
    """Appends the leaves."""
    if not isinstance(value, tuple | list | dict):
        leaves.append(value)
        return None
    if depth == _MAX_DEPTH:
        raise ArgumentError(f"An argument is nested more than {_MAX_DEPTH} deep. Make it flatter.")
    if isinstance(value, dict):
        return dict, tuple(value), tuple([flatten(each, leaves, depth + 1) for each in value.values()])
    kind = list if isinstance(value, list) else type(value) if hasattr(value, "_make") else tuple
    return kind, (), tuple([flatten(each, leaves, depth + 1) for each in value])


def unflatten(skeleton: Skeleton, leaves: Iterator[Any]) -> Any:
    if skeleton is None:
        return next(leaves)
    kind, keys, parts = skeleton
    items = [next(leaves) if part is None else unflatten(part, leaves) for part in parts]
    return dict(zip(keys, items, strict=True)) if kind is dict else getattr(kind, "_make", kind)(items)


def paths(skeleton: Skeleton, name: str) -> Iterator[str]:
    """A name for each leaf, such as `p['w']`."""
    if skeleton is None:
        yield name
        return
    _, keys, parts = skeleton
    for key, part in zip(keys or range(len(parts)), parts, strict=True):
        yield from paths(part, f"{name}[{key!r}]")


def matching(skeleton: Skeleton, value: Any) -> list[Any]:
    """The leaves of a nest, in which None stands for all below it. Raises LookupError if the skeleton differs."""
    if skeleton is None:
        return [value]
    kind, keys, parts = skeleton
    if value is None:
        items = [None] * len(parts)
    elif isinstance(value, Mapping if kind is dict else tuple | list) and len(value) == len(parts):
        items = [value[key] for key in keys or range(len(parts))]
    else:
        raise LookupError
    return [leaf for part, item in zip(parts, items, strict=True) for leaf in matching(part, item)]
