"""Sets up a process for Triton code that knows nothing of Ricci, for `ricci exec` and `pytest --ricci`."""

from __future__ import annotations

import os
from collections import Counter

from ricci._base import settings
from ricci._base.lazy import imported
from ricci._base.wording import counted
from ricci.interop import triton_choice, triton_jit, triton_reference
from ricci.interop.patching import Patches
from ricci.interop.triton_patch import patch_triton

Counts = tuple[int, dict[tuple[str, str], int]]  # Ricci's launches, and Triton's by function and reason


def start(sanitize: bool) -> Patches:
    """Patches Triton. With no GPU, it also puts PyTorch's "cuda" tensors on the CPU. Neither is imported for that."""
    patches = Patches()
    if triton_reference.is_the_default():
        set_variable(patches, settings.DEVICE, settings.device() or "cpu")
        set_variable(patches, settings.SANITIZE, (os.environ.get(settings.SANITIZE) or "1") if sanitize else "0")
        set_variable(patches, "TORCHDYNAMO_DISABLE", "1")  # its compilers would write code for a real GPU
        patches.when_imported("torch", lambda: imported("ricci.interop.emulated_cuda").install(patches))
        patches.when_imported("triton", lambda: _time_without_graphs(patches))
    patches.enter_context(patch_triton())
    return patches


def set_variable(patches: Patches, name: str, value: str) -> None:
    if name in os.environ:
        patches.callback(os.environ.__setitem__, name, os.environ[name])
    else:
        patches.callback(os.environ.pop, name, None)
    os.environ[name] = value


def _time_without_graphs(patches: Patches) -> None:
    testing = imported("triton.testing")

    def do_bench_cudagraph(fn: object, rep: int = 20, *args: object, **options: object) -> object:
        return testing.do_bench(fn, 1, rep, *args, **options)

    patches.set(testing, "do_bench_cudagraph", do_bench_cudagraph)


def count_launches() -> Counts:
    """This process's Triton launches, in a form that pytest-xdist can send."""
    return triton_choice.count_launches(), dict(triton_jit.handed_over)


def summary(processes: list[Counts]) -> list[str]:
    """Who launched their Triton kernels."""
    own = sum(count for count, _ in processes)
    others = sum((Counter(each) for _, each in processes), Counter[tuple[str, str]]())
    if not own and not others:
        return []
    lines = [f"Ricci made {own:,} of {counted(own + others.total(), 'Triton launch', 'Triton launches')}."]
    lines += [f"{count:,} of {name} went to Triton: {why}" for (name, why), count in others.items()]
    return lines
