"""What `triton_dispatch` asks of Triton: to choose a kernel, to tune, or to launch what Ricci cannot."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import inspect
import itertools
import math
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn

from ricci._base import settings
from ricci._base.lazy import imported
from ricci._base.wording import type_name
from ricci._core.device.device import Device, cuda_driver, device
from ricci._core.device.recorder import TracerBase, find_recorder
from ricci._core.memory.transfer import find_array
from ricci.errors import ArgumentError, CudaError
from ricci.interop import triton_reference
from ricci.interop.triton_launch import Variant
from ricci.tracing.scalars import Scalar

Condition = tuple[object, object, object]  # a dict, a key and its value; or a list that is empty, and None twice
Comparison = tuple[object, object]  # a global that could change in place, and Triton's copy of it

ABSENT = object()
_OLDEST, _NEWEST = (3, 4), (3, 9)
# The knobs that Triton's `run` reads at each call.
_HOOKS = ("launch_enter_hook", "launch_exit_hook", "add_stages_inspection_hook")
_KNOBS = {"runtime": ("debug", *_HOOKS), "compilation": ("instrumentation_mode", "fpsan_homomorphic_casts")}

handed_over: collections.Counter[tuple[str, str]] = collections.Counter()  # by function and reason
patched_runs: set[object] = set()  # those of `patch_triton` that are in place


@functools.cache
def own_runs() -> dict[str, tuple[Any, Callable[..., Any]]]:
    """Each kind of Triton's objects, with its class and its `run` as that was before any patch of Ricci's."""
    runtime = imported("triton").runtime
    classes = {"jit": runtime.JITFunction, "tuner": runtime.Autotuner, "heuristics": runtime.Heuristics}
    return {kind: (each, each.run) for kind, each in classes.items()}


def is_tritons_own(method: object) -> bool:
    return method in patched_runs or any(method is run for _, run in own_runs().values())


def _kind_of(function: object) -> str | None:
    return next((kind for kind, (each, _) in own_runs().items() if isinstance(function, each)), None)


def unknown_version() -> str | None:
    version = imported("triton").__version__
    if _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= _NEWEST:
        return None
    return f"Ricci knows Triton {_OLDEST[0]}.{_OLDEST[1]} to {_NEWEST[0]}.{_NEWEST[1]}, and this is {version}"


def examine(function: Any) -> tuple[str | None, str | None]:
    """Its kind, and why Ricci cannot do the work of its `run`, if there is a reason."""
    kind = _kind_of(function)
    if kind is None:
        return None, f"Ricci does not know {type_name(function)}"
    if reason := unknown_version():
        return kind, reason
    if not getattr(own_runs()[kind][1], "__globals__", {}).get("__name__", "").startswith("triton.runtime."):
        return kind, "another library has replaced Triton's run method"
    parameters = function.signature.parameters.values() if kind == "jit" else ()
    if any(each.kind is not inspect.Parameter.POSITIONAL_OR_KEYWORD for each in parameters):
        return kind, "it has * or / among its parameters"
    return kind, None


def prepare_for_reference() -> None:
    """Gives Triton a driver if it has none, since libraries ask for the target before they launch anything."""
    if triton_reference.is_the_default() and (settings.device() or not _has_other_vendors_gpu()):
        triton_reference.install()


def _has_other_vendors_gpu() -> bool:
    backends = imported("triton.backends").backends
    return cuda_driver() is None and any(each.driver.is_active() for name, each in backends.items() if name != "nvidia")


def _uses_reference(chosen: Device) -> bool:
    if not triton_reference.runs_ptx_on_cpu(chosen) or (not settings.device() and _has_other_vendors_gpu()):
        return False
    triton_reference.install()
    return True


def _devices_in(values: Iterable[Any]) -> Iterator[Device]:
    for value in values:
        if isinstance(value, tuple):
            yield from _devices_in(value)
        elif hasattr(value, "data_ptr") or hasattr(value, "block_shape"):
            with contextlib.suppress(ArgumentError):  # the launch will explain
                found = find_array(getattr(value, "base", value), "")
                if found is not None and found.device is not None:
                    yield found.device


@contextlib.contextmanager
def _on_their_device(args: tuple[Any, ...], keywords: dict[str, Any]) -> Iterator[bool]:
    """Makes the arguments' device current, for Triton too. Gives whether that is the reference device."""
    with next(_devices_in((*args, *keywords.values())), None) or device() as chosen, contextlib.ExitStack() as stack:
        if not triton_reference.runs_ptx_on_cpu(chosen):
            driver = imported("triton").runtime.driver.active
            if (before := driver.get_current_device()) != chosen.index:
                driver.set_current_device(chosen.index)
                stack.callback(driver.set_current_device, before)
        yield _uses_reference(chosen)


def active_hook(function: Any) -> str | None:
    """A hook that must see each launch, as a reason to leave it to Triton."""
    if function.pre_run_hooks:
        return "it has a pre-run hook"
    runtime = imported("triton").knobs.runtime
    hooks = {name: getattr(runtime, name, None) for name in _HOOKS}
    return next((f"Triton's {name} is set" for name, hook in hooks.items() if getattr(hook, "calls", hook)), None)


def choose(
    function: Any, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[Any, Variant | str, list[Condition], list[Comparison]] | None:
    """The kernel that Triton would launch, its `Variant` or why it has none, and when that choice stands."""
    with _on_their_device(args, keywords) as is_on_reference:
        plain = {name: _untraced(each) for name, each in keywords.items()}
        compiled = own_runs()["jit"][1](function, *map(_untraced, args), **{**plain, "warmup": True})
        if compiled is None:
            return None
        compiled = compiled.result() if hasattr(compiled, "result") else compiled
        _load(compiled)
        if is_on_reference:
            variant = compiled.function
        elif (variant := vars(compiled).get("_ricci_variant")) is None:
            try:
                variant = Variant(compiled)
            except (ArgumentError, CudaError) as error:
                variant = str(error)
            compiled._ricci_variant = variant
        index = imported("triton").runtime.driver.active.get_current_device()
    conditions, comparisons = list(_conditions(function, index, compiled)), []
    for (name, _), (copied, scope) in function.used_global_vals.items():
        conditions.append(_unchanged(scope, name))
        value = scope[name]
        if type(value) is imported("triton.language").constexpr and _is_immutable(value.value):
            conditions.append(_unchanged(vars(value), "value"))
        elif not _is_immutable(value):
            comparisons.append((value, copied))
    return compiled, variant, conditions, comparisons


def _untraced(value: object) -> object:
    """Making the key has already tied a trace to each number whose value matters to Triton."""
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(map(_untraced, value))  # a named tuple has `_make`
    return value.value if isinstance(value, Scalar) else value


def _load(compiled: Any) -> None:
    """Raises OutOfResources, and sets `n_regs` for the caller."""
    compiled._init_handles()
    if isinstance(launch := getattr(compiled, "_run", None), functools.partial):
        launch()  # Triton raises only once for too many threads, and then leaves that to this function


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return value is None or isinstance(value, int | float | str | type | imported("triton.language").dtype)


def _unchanged(fields: dict[Any, Any], name: object) -> Condition:
    return fields, name, fields.get(name, ABSENT)


def _conditions(function: Any, index: int, compiled: Any) -> Iterator[Condition]:
    """What Triton's `run` looks at besides the arguments and the globals."""
    yield from (_unchanged(vars(function), name) for name in ("debug", "device_caches", "pre_run_hooks"))
    yield function.pre_run_hooks, None, None
    yield _unchanged(function.device_caches, index)
    kernels = function.device_caches[index][0]
    key = next((key for key, each in reversed(list(kernels.items())) if each is compiled), "")
    yield kernels, key, compiled
    knobs = imported("triton").knobs
    for group, names in _KNOBS.items():
        yield _unchanged(vars(knobs), group)
        yield from (_unchanged(vars(getattr(knobs, group)), name) for name in names)
    for name in _HOOKS:
        if hasattr(hook := getattr(knobs.runtime, name, None), "calls"):
            yield hook.calls, None, None  # type: ignore[union-attr]


def hand_over(function: Any, args: tuple[Any, ...], keywords: dict[str, Any], reason: str) -> Any:
    """Runs Triton's own `run`. On the reference device, that too ends in a launch of Ricci's."""
    kind = _kind_of(function)
    assert kind is not None
    if kind == "tuner":
        return tune(function, function.fn, args, keywords) if patched_runs else call_foreign(function, args, keywords)
    is_lost = not _uses_reference(device()) and (kind == "jit" or not patched_runs)
    if is_lost:
        _refuse_capture(function, reason)
    result = own_runs()[kind][1](function, *args, **keywords)
    if is_lost:
        _note(function, reason)
    return result


def call_foreign(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """For an object with a `run` of its own. Under `patch_triton`, what that calls comes back to Ricci."""
    is_lost = not _uses_reference(device()) and not patched_runs
    reason = f"Ricci cannot stand in for this {type_name(function)} without ricci.patch_triton()"
    if is_lost:
        _refuse_capture(function, reason)
    result = function.run(*args, **keywords)
    if is_lost:
        _note(function, reason)
    return result


def _refuse_capture(function: Any, reason: str) -> None:
    if isinstance(recorder := find_recorder(), TracerBase):
        recorder.refuse(f"needs Triton's own launcher for {_name_of(function)}")
    elif recorder is not None:
        raise ArgumentError(
            f"ricci.capture() cannot record {_name_of(function)}, which needs Triton's own launcher: "
            f"{reason.rstrip('.')}. Call it outside the block, or use torch.cuda.graph."
        )


def _name_of(function: Any) -> str:
    while hasattr(function, "fn"):
        function = function.fn
    return getattr(function, "__name__", type_name(function))


def _note(function: Any, reason: str) -> None:
    name = _name_of(function)
    kind = re.sub(r"0x[0-9a-f]+|\d[\d,.]*", "", reason)  # one warning for all sizes and addresses
    handed_over[name, kind] += 1
    if handed_over[name, kind] == 1:
        frames = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        inner = itertools.takewhile(lambda module: module.startswith(("ricci.", "triton.", "torch._dynamo")), frames)
        message = f"{name} goes through Triton's own launcher, which is slower: {reason.rstrip('.')}."
        warnings.warn(message, RuntimeWarning, stacklevel=len(list(inner)) + 1)


def tune(tuner: Any, inner: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Runs Triton's tuner around `inner`, which stands for `tuner.fn`."""
    trial = copy.copy(tuner)  # it shares the cache
    trial.fn = inner
    with _on_their_device(args, keywords) as is_on_reference:
        if is_on_reference:
            _stop_timing(trial)
            if index := triton_reference.ordinal():  # a GPU must not inherit a choice that was never timed
                trial.cache = vars(tuner).setdefault("_ricci_untimed", {}).setdefault(index, {})
        if isinstance(recorder := find_recorder(), TracerBase):
            trial._bench = functools.partial(_stop_trace, recorder, trial._bench)
        elif recorder is not None:
            trial._bench = functools.partial(_refuse_tuning, _name_of(tuner))
        try:
            return own_runs()["tuner"][1](trial, *args, **keywords)
        finally:
            results = ("best_config", "configs_timings", "bench_time")
            vars(tuner).update({name: value for name, value in vars(trial).items() if name in results})


def _stop_trace(tracer: TracerBase, bench: Callable[..., Any], *args: object, **keywords: object) -> Any:
    tracer.refuse("has a Triton function that is still to be tuned")
    return bench(*args, **keywords)


def _refuse_tuning(name: str, *args: object, **keywords: object) -> NoReturn:
    raise ArgumentError(f"{name} cannot be tuned inside ricci.capture(). Call it once before, with these sizes.")


def _stop_timing(tuner: Any) -> None:
    """Makes the first valid configuration win. The others are tried only if all are to be checked."""
    inner, bench, checks_all, has_winner = tuner.fn, tuner._bench, settings.checks_all_triton_configs(), False

    def load(*args: Any, **keywords: Any) -> None:
        _load(inner.run(*args, **{**keywords, "warmup": True}))

    def run_once(call: Callable[[], None], **options: object) -> list[float]:
        call()
        return [0.0] * 3

    def try_config(*args: Any, config: object, **keywords: Any) -> Any:
        nonlocal has_winner
        if has_winner and not checks_all:
            return [math.inf] * 3
        tuner.fn = inner if checks_all else SimpleNamespace(run=load)
        try:
            times = bench(*args, config=config, **keywords)
        except CudaError as error:
            error.args = (f"{error.args[0]}\nTriton's configuration was {config}.", *error.args[1:])
            raise
        finally:
            tuner.fn = inner
        has_winner |= times[0] == 0
        return times

    tuner._bench, tuner.do_bench, tuner.cache_results = try_config, run_once, False
