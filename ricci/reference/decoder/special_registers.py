"""The special registers, such as `%tid.x`."""

from __future__ import annotations

import math
import re

from ricci.reference import hardware
from ricci.reference.decoder.emitter import Emitter
from ricci.reference.decoder.forms import Unsupported
from ricci.reference.decoder.ops import Slot
from ricci.reference.decoder.types import U32, U64
from ricci.reference.engine.enums import RESERVED_SHARED_BYTES
from ricci.reference.shape import Shape

_BY_AXIS = ("%tid", "%ctaid", "%clusterid", "%cluster_ctaid")
# The registers that an operation computes: the operation, and the axis.
_VARYING: dict[str, tuple[str, int]] = {
    **{f"{name}.{letter}": (name, axis) for name in _BY_AXIS for axis, letter in enumerate("xyz")},
    **{name: (name, 0) for name in ("%laneid", "%warpid", "%cluster_ctarank")},
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), ("%globaltimer", 0)),
}
_PER_LAUNCH = re.compile(
    r"%(?:(?:ntid|nctaid|nclusterid|cluster_nctaid)\.[xyz]|cluster_nctarank|is_explicit_cluster|gridid|nwarpid|nsmid"
    r"|(?:dynamic|total|aggr)_smem_size|envreg[12])"
)
_SHAPE_NAMES = [f"%{name}.{axis}" for name in ("ntid", "nctaid", "nclusterid", "cluster_nctaid") for axis in "xyz"]
RESERVED_OFFSET = "%reserved_smem_offset_1"
_LANE_MASKS = {"eq": (1, 0), "lt": (1, -1), "le": (2, -1), "ge": (-1, 0), "gt": (-2, 0)}  # (a << lane) + b
_DERIVED = ("%smid", "%clock_hi", "%globaltimer_hi", *(f"%lanemask_{which}" for which in _LANE_MASKS))
_OTHERS = re.compile(
    r"%(?:pm\d(?:_64)?|envreg\d+|reserved_smem_offset\w+|current_graph_exec|n?(?:tid|ctaid|clusterid)(?:\.w)?"
    r"|perctamemory(?:offset|size)|locality_domain_\w+)"
)


def exists(name: str) -> bool:
    return name in _VARYING or name in _DERIVED or bool(_PER_LAUNCH.fullmatch(name))


def read(code: Emitter, name: str) -> Slot | None:
    """The slot that holds the register's value, or None if there is no such special register."""
    if name in _VARYING:
        return code.compute(_VARYING[name][0], immediates=[_VARYING[name][1]])
    if name == RESERVED_OFFSET:
        return code.compute("in_own_block", code.pool.deferred(name))
    if _PER_LAUNCH.fullmatch(name):
        return code.pool.deferred(name)
    if name == "%smid":
        return code.compute(
            "rem", code.compute("linear_block_index"), code.pool.deferred("%nsmid"), immediates=U32.integer
        )
    if name in ("%clock_hi", "%globaltimer_hi"):
        return code.compute("shr", code.compute("%globaltimer"), code.constant(32), immediates=U64.integer)
    if name in _DERIVED:
        shifted, added = _LANE_MASKS[name[-2:]]
        return code.plus(code.compute("shl", code.constant(shifted), code.compute("%laneid")), added)
    if _OTHERS.fullmatch(name):
        raise Unsupported(f"the special register {name}")
    return None


def of_shape(model: hardware.Model, shape: Shape, static_shared: int) -> dict[object, int]:
    """The values that are the same in every launch of one shape."""
    cluster = shape.cluster or (1, 1, 1)
    clusters = [blocks // each for blocks, each in zip(shape.grid, cluster, strict=True)]
    return {
        **dict(zip(_SHAPE_NAMES, (*shape.block, *shape.grid, *clusters, *cluster), strict=True)),
        "%cluster_nctarank": math.prod(cluster),
        "%is_explicit_cluster": shape.cluster is not None,
        "%nwarpid": model.warps_per_sm,
        "%nsmid": model.sm_count,
        "%dynamic_smem_size": shape.shared,
        "%total_smem_size": shape.shared + static_shared,
        "%aggr_smem_size": shape.shared + static_shared + RESERVED_SHARED_BYTES,
    }


def of_launch(serial: int, workspace: int) -> dict[object, int]:
    """Cooperative groups look in the two `%envreg`s for the counter of a grid-wide barrier."""
    return {"%gridid": serial, "%envreg1": workspace >> 32, "%envreg2": workspace & 0xFFFFFFFF}
