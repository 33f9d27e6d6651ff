"""The kernels of attention and its gradients, none of which stores the scores."""

from __future__ import annotations

from collections.abc import Callable

from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.kernels.attention import mma, split, wgmma
from ricci.lang.gpu.kernels.emitter import Emitter
from ricci.lang.gpu.storage import Storage

# By `Group.kind`. Only `mma.sync` kernels of the usual width may share a launch.
EMITTERS: dict[str, Callable[[Group, Storage], Emitter]] = {
    "attention": mma.Forward,
    "query_gradient": mma.QueryGradient,
    "key_gradient": mma.KeyGradient,
    "wide_attention": mma.Forward,
    "wide_query_gradient": mma.QueryGradient,
    "wide_key_gradient": mma.KeyGradient,
    "wgmma_attention": wgmma.Forward,
    "wgmma_query_gradient": wgmma.QueryGradient,
    "wgmma_key_gradient": wgmma.KeyGradient,
    "split_attention": split.SplitKeys,
    "combine_attention": split.Combine,
}
