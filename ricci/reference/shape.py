"""The configuration of one launch."""

from __future__ import annotations

from typing import NamedTuple

from ricci.ptx.image import Dims


class Shape(NamedTuple):
    grid: Dims
    block: Dims
    shared: int
    cluster: Dims | None
    cooperative: bool
