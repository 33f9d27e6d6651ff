"""An operation's place in PTX's memory model."""

from __future__ import annotations

from typing import NamedTuple

from ricci.reference.engine.enums import Fence, MemoryOrder, Proxy, Space, ThreadScope


class Semantics(NamedTuple):
    """The engine's struct of the same name. Results do not depend on it, because every write is visible at once."""

    order: MemoryOrder = MemoryOrder.WEAK
    scope: ThreadScope = ThreadScope.NONE
    proxy: Proxy = Proxy.GENERIC  # for a proxy fence, the proxy that it orders with the generic one
    fence: Fence = Fence.NONE
    fenced_space: Space = Space.GENERIC  # the only space that a fence orders; GENERIC for all of them


WEAK = Semantics()
