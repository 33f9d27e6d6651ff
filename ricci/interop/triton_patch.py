"""`patch_triton`."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from ricci._base.lazy import imported
from ricci._base.locks import Lock
from ricci._base.values import flag
from ricci.errors import ArgumentError
from ricci.interop import triton_dispatch, triton_jit
from ricci.interop.patching import Patches

_lock = Lock()
_active: list[TritonPatch] = []  # the newest one decides on replay
_patches = Patches()


class TritonPatch:
    """What `patch_triton` returns. `undo()`, or the end of a `with` block, gives Triton its launcher back."""

    def __init__(self, replay: bool) -> None:
        self._replay = replay

    def undo(self) -> None:
        """Ends this patch. Others that are in place stay."""
        with _lock:
            if self in _active:
                _active.remove(self)
                _refresh()

    def __enter__(self) -> TritonPatch:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("A patch belongs to its process, and cannot be copied. Call ricci.patch_triton() there.")


def patch_triton(*, replay: bool = False) -> TritonPatch:
    """Makes every `fn[grid](...)` of Triton's in this process launch through Ricci.

    Triton still compiles and tunes. If it has not been imported yet, the patch takes effect when it is.

    Parameters
    ----------
    replay : bool
        Launches through cached graphs, which costs the host less and the GPU a little more.

    Returns
    -------
    TritonPatch
        Use it in a `with` block, or call its `undo()`, to end the patch.
    """
    patch = TritonPatch(flag(replay, "patch_triton: replay"))
    with _lock:
        _active.append(patch)
        _refresh()
    return patch


def _refresh() -> None:
    _patches.close()
    if _active:
        _patches.when_imported("triton", _apply)


def _apply() -> None:
    replay = _active[-1]._replay
    index: Any = triton_dispatch.index_replaying if replay else triton_dispatch.index
    for name, (kind, own_run) in triton_jit.own_runs().items():
        run = _patched_run(own_run, replay)
        _patches.set(kind, "run", run)
        # Dynamo knows jit functions and tuners by their types, but it traces the methods of heuristics.
        _patches.set(kind, "__getitem__", _traceable(index, kind.__getitem__) if name == "heuristics" else index)
        triton_jit.patched_runs.add(run)
    _patches.when_imported("torch", _watch_dynamo)
    _patches.callback(triton_jit.patched_runs.clear)
    helper = type(imported("triton").cdiv)
    if helper.__name__ == "ConstexprFunction" and triton_jit.unknown_version() is None:
        _patches.set(helper, "__call__", _patched_call(helper.__call__))
    triton_jit.prepare_for_reference()


def _is_tracing() -> bool:
    return False


def _watch_dynamo() -> None:
    _patches.set(sys.modules[__name__], "_is_tracing", imported("torch").compiler.is_dynamo_compiling)


def _traceable(index: Any, own_index: Any) -> Any:
    return lambda self, grid: own_index(self, grid) if _is_tracing() else index(self, grid)


def _patched_call(own_call: Any) -> Any:
    """`triton.cdiv` and its kin look for constexprs to unwrap, which takes longer than the rest of a launch."""

    def call(self: Any, *args: Any, _semantic: object = None, **keywords: Any) -> Any:
        for each in args:
            if type(each) is not int:
                break
        else:
            if _semantic is None and not keywords:
                return self.fn(*args)
        return own_call(self, *args, _semantic=_semantic, **keywords)

    return call


def _patched_run(own_run: Any, replay: bool) -> Any:
    """For wrappers and subclasses that call `run` themselves."""

    def run(self: Any, *args: Any, **keywords: Any) -> Any:
        if _is_tracing() or keywords.get("warmup", True) or "grid" not in keywords:
            return own_run(self, *args, **keywords)
        del keywords["warmup"]
        grid = keywords.pop("grid")
        return triton_dispatch.run_stage(self, args, keywords, grid, replay)

    return run
