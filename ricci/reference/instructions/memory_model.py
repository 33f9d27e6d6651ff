"""Reads an instruction's ordering, scope and proxy from its modifiers, with PTX's defaults for those left out."""

from __future__ import annotations

import functools

from ricci.reference.engine.enums import Fence, MemoryOrder, Proxy, Space, ThreadScope
from ricci.reference.engine.semantics import WEAK, Semantics

ATOMIC = Semantics(MemoryOrder.RELAXED, ThreadScope.GPU)
ASYNC_PROXY = Semantics(proxy=Proxy.ASYNC)

_ORDERS = {each.name.lower(): each for each in MemoryOrder}
_SCOPES = {
    **{each.name.lower(): each for each in ThreadScope if each},
    "gl": ThreadScope.GPU,
    "volatile": ThreadScope.SYS,  # PTX treats it as .relaxed.sys
}
_FENCED_PROXIES = {"async": Proxy.ASYNC, "tensormap": Proxy.TENSORMAP, "alias": Proxy.ALIAS}
_FENCED_SPACES = {"global": Space.GLOBAL, "shared::cta": Space.SHARED, "shared::cluster": Space.CLUSTER}


@functools.lru_cache(maxsize=1024)
def semantics_of(name: str, default: Semantics = WEAK) -> Semantics:
    """`default`, changed by the modifiers in the instruction's `name`. The rule must still take those modifiers."""
    order, scope, proxy = default.order, default.scope, default.proxy
    for word in name.split(".")[1:]:
        order, scope = _ORDERS.get(word, order), _SCOPES.get(word, scope)
        if word in ("nc", "proxy::readonly"):
            proxy = Proxy.READONLY
    return default._replace(order=order, scope=scope, proxy=proxy)


def semantics_of_fence(name: str) -> Semantics:
    opcode, *words = name.replace("sync_restrict::", "").replace("::generic", "").split(".")
    space = next((_FENCED_SPACES[word] for word in words if word in _FENCED_SPACES), Space.GENERIC)
    if proxy := next((_FENCED_PROXIES[word] for word in words if word in _FENCED_PROXIES), None):
        return semantics_of(name, Semantics(proxy=proxy, fence=Fence.PROXY, fenced_space=space))
    order = MemoryOrder.SC if opcode == "membar" else MemoryOrder.ACQ_REL
    fence = Fence.MBARRIER_INIT if "mbarrier_init" in words else Fence.THREAD
    return semantics_of(name, Semantics(order, fence=fence, fenced_space=space))
