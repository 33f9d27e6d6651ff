"""The processes of a `torch.distributed` group, and what their hosts tell each other."""

from __future__ import annotations

import functools
import hashlib
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ricci._base.lazy import imported
from ricci._base.locks import Lock
from ricci._base.wording import describe
from ricci.errors import ArgumentError, RicciError

Claims = tuple[str, ...]  # what a rank is about to do, as phrases like "passes f32[8] for `x`"
_known: weakref.WeakKeyDictionary[Any, Ranks] = weakref.WeakKeyDictionary()


def of_group(group: object) -> Ranks:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not isinstance(group, getattr(dist, "ProcessGroup", ())):
        raise ArgumentError(
            f"group is a torch.distributed group that this process is in, but got {describe(group)}. "
            "Pass torch.distributed.group.WORLD, after init_process_group."
        )
    return _known.get(group) or _known.setdefault(group, Ranks(group))


@functools.lru_cache(1024)
def _digest(claims: Claims) -> int:
    return int.from_bytes(hashlib.sha256(repr(claims).encode()).digest()[:7], "little")


class Ranks:
    """It keeps no group alive, since threads that outlive `destroy_process_group` can abort the process's exit."""

    def __init__(self, group: Any) -> None:
        self.torch: Any = imported("torch")
        self.dist = self.torch.distributed
        self.members: list[int] = self.dist.get_process_group_ranks(group)
        kinds = [each.partition(":")[0] for each in self.dist.get_backend_config(group).split(",")]
        self.timeout = group._get_backend(self.torch.device("cpu" if "cpu" in kinds else kinds[0])).options._timeout
        self._group = weakref.ref(group) if "cpu" in kinds else None
        self.lock = Lock()  # held from an agreement until its work is queued
        self.loss: str | None = None  # why the others cannot be reached any more

    @property
    def group(self) -> Any:
        """One that takes host memory. Beside a group for NCCL alone, it is made at the first call."""
        if self._group is None:
            made = self.dist.new_group(self.members, self.timeout, "gloo", use_local_synchronization=True)
            self._group = weakref.ref(made)
        if (group := self._group()) is None or not self.dist.is_initialized():
            raise ArgumentError("This program's process group has been destroyed. Load it with another.")
        return group

    @property
    def position(self) -> int:
        return int(self.group.rank())

    def agree(self, claims: Claims, progress: int = 0) -> None:
        """Waits for all ranks, and raises on each unless they have the same claims, and have got equally far."""
        own = _digest(claims) + progress
        extremes = np.array([own, -own], np.int64)
        self._call(self.dist.all_reduce, self.torch.from_numpy(extremes), self.dist.ReduceOp.MAX)
        if extremes[0] == -extremes[1]:
            return
        everyones: list[Any] = [None] * len(self.members)
        self._call(self.dist.all_gather_object, everyones, claims)
        names = self.dist.get_process_group_ranks(self.group)
        for said in itertools.zip_longest(*everyones, fillvalue="does not"):
            for name, claim in zip(names, said, strict=True):
                if claim != said[0]:
                    raise ArgumentError(
                        f"The ranks differ: rank {names[0]} {said[0]}, but rank {name} {claim}. "
                        "Make the same calls on every rank, with the same shapes."
                    )
        raise RicciError("The ranks are out of step, since an earlier call failed on only some. Restart them all.")

    def add_up(self, values: Any) -> None:
        """In place. It agrees first, because Gloo aborts the process if the sizes differ."""
        with self.lock:
            self.agree((f"is inside a call, with {values.size:,} of {values.dtype} to add up",))
            self._call(self.dist.all_reduce, self.torch.from_numpy(values))

    def _call(self, collective: Callable[..., object], *arguments: object) -> None:
        if self.loss is None:
            try:
                collective(*arguments, group=self.group)
                return
            except RuntimeError as error:
                self.loss = str(error).partition("\n")[0]
        raise RicciError(f"Another rank has ended, or has not come within {self.timeout}. Restart all. ({self.loss})")
