"""A kernel that is ready to launch."""

from __future__ import annotations

import functools
import math
from array import array
from dataclasses import dataclass

from ricci.ptx.image import Dims
from ricci.ptx.syntax import Function
from ricci.reference.decoder.layout import NamedRegion, table_of
from ricci.reference.decoder.module import LoadedModule
from ricci.reference.decoder.ops import Op, Slot
from ricci.reference.engine import _engine

# CUfunction_attribute
_MAX_THREADS, _SHARED_BYTES, _LOCAL_BYTES, _CLUSTER_MUST_BE_SET, _REQUIRED_CLUSTER = 0, 1, 3, 10, 11


@dataclass
class LinkedKernel:
    """The linker's result: code, and the layout of its memory."""

    function: Function
    unsupported: dict[str, int]  # each feature that the engine lacks, with the first line that uses it
    ops: list[Op]
    code: _engine.Code
    entry: int
    register_bits: list[int]
    constants: array[int]
    launch_constants: dict[object, Slot]
    parameters: list[NamedRegion]
    shared: list[NamedRegion]
    module_variables: list[NamedRegion]  # those in global memory that it names
    dynamic_shared_start: int
    static_shared_bytes: int
    local: list[NamedRegion]  # the kernel's variables, and then the frames of its calls
    frame: Slot
    frame_bytes: int  # of the kernel's own frame
    stack_bytes: int  # of all frames, on the deepest chain of calls
    is_recursive: bool
    copies_asynchronously: bool
    source_bytes: int  # of the kernel and all that it may call
    flows: object = None  # kept here by the checker, when it first needs them
    granule: int = 0  # likewise by run/team.py: the bytes of its narrowest write
    failed_teams: int = 0  # how many in a row have had their work undone

    @functools.cached_property
    def local_table(self) -> bytes:
        return table_of(self.local)


class Kernel:
    """What a `CUfunction` stands for: linked code, its module, and what its directives require."""

    def __init__(self, module: LoadedModule, linked: LinkedKernel) -> None:
        self.module = module
        self.linked = linked
        self.latest_setup: object = None  # kept here by state/launch.py
        directives = linked.function.directives
        x, y, z, *_ = (*directives.get("reqnctapercluster", (0,)), 1, 1, 1)
        self.required_cluster: Dims | None = (min(x, 1024), min(y, 1024) or 1, min(z, 1024) or 1) if x else None
        self.grid_counts_clusters = "blocksareclusters" in directives
        if self.grid_counts_clusters and not (self.required_cluster and "reqntid" in directives):
            message = ".blocksareclusters needs .reqntid and .reqnctapercluster. Add them."
            raise module.unit.error(linked.function.line, message)
        self.attributes = {
            _MAX_THREADS: min(math.prod(directives.get("maxntid", (1024,))), 1024),
            _SHARED_BYTES: linked.static_shared_bytes,
            _LOCAL_BYTES: linked.frame_bytes,
            _CLUSTER_MUST_BE_SET: "explicitcluster" in directives,
            **dict(enumerate(self.required_cluster or (), _REQUIRED_CLUSTER)),
        }

    def blocks_per_sm(self, threads: int, dynamic_shared: int) -> int:
        return self.module.model.blocks_per_sm(threads, dynamic_shared + self.linked.static_shared_bytes)
