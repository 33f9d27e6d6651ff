"""One call of an operator in a JAX program: what XLA is asked for, and what its handler then runs."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ricci._base.lazy import imported
from ricci._base.wording import callers_level
from ricci._core.device.device import Device, device
from ricci.errors import ArgumentError
from ricci.operators import _handler
from ricci.operators.forms import Form
from ricci.operators.variant import Specialization, Unknown, Variant, buffer_forms, is_rehearsed
from ricci.runtime.memory import Array
from ricci.tracing import _reading, trace

jax: Any = imported("jax")
_MAX_EAGER_SITES = 4  # for one plan; outside `jit`, XLA compiles a program for each
_WITH_PYTHON, _CAPTURABLE = "ricci_operator", "ricci_operator_in_graph"

for _target, _on_gpu in ((_WITH_PYTHON, _handler.ON_GPU), (_CAPTURABLE, _handler.ON_GPU_OR_IN_GRAPH)):
    jax.ffi.register_ffi_target(_target, _handler.ON_HOST, platform="cpu")
    jax.ffi.register_ffi_target(_target, _on_gpu, platform="CUDA")


class Request(NamedTuple):
    """A call before XLA has it."""

    variant: Variant
    devices: Sequence[Device]  # on which it may run
    forms: tuple[Form, ...]
    leaves: Sequence[Any]  # with `Unknown` for each number that JAX holds
    found: Specialization | None  # None if the launch needs the values of such numbers
    outputs: list[Form]
    is_eager: bool


def call(request: Request, leaves: Sequence[Any]) -> list[Any]:
    """The outputs, and then the new values of the inputs that are changed."""
    variant, found = request.variant, request.found
    operands = [leaves[at] for at in variant.arrays]
    reason = _why_python(request)
    if found is not None and found.trace is not None and not reason:
        site, buffers = _with_plans(request, found), buffer_forms(found)
        operands += [array for array, _ in found.trace.outside]
    else:
        if reason and not request.is_eager and not request.devices[0]._driver.is_synchronous:
            message = f"{variant.name} runs Python inside this JAX program, which is slower, because {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=callers_level())
        late = [at for at in variant.numbers if request.is_eager or type(request.leaves[at]) is Unknown]
        numbers = [_as_bytes(leaves[at]) for at in late]
        site, buffers = _with_python(request, tuple(late), tuple(dtype for _, dtype in numbers)), request.outputs
        operands += [each for each, _ in numbers]
    results = [*buffers, *(request.forms[index] for index in variant.mutated)]
    outside = found.trace.outside if found and found.trace else ()
    function = jax.ffi.ffi_call(
        _CAPTURABLE if site.may_be_captured else _WITH_PYTHON,
        [jax.ShapeDtypeStruct(each.shape, _held_by_jax(each, variant)) for each in results],
        vmap_method="sequential",
        has_side_effect=any(use.is_written for _, use in outside),
        input_output_aliases={index: len(buffers) + at for at, index in enumerate(variant.mutated)},
    )
    values = function(*operands, site=np.int64(site.number))
    return [*values[: len(request.outputs)], *values[len(buffers) :]]


def _held_by_jax(form: Form, variant: Variant) -> Any:
    if jax.dtypes.canonicalize_dtype(form.dtype) != form.dtype:
        raise ArgumentError(
            f"{variant.name} has an output of {form.dtype}, which JAX would narrow. Use 32 bits, or set jax_enable_x64."
        )
    return form.dtype


def _why_python(request: Request) -> str | None:
    """Why C cannot repeat the launches by itself; None if it can."""
    found = request.found
    if found is None or any(type(each) is Unknown for each in request.leaves):
        return "a number is traced, and must come back from the GPU. Make it static, or read it from an array"
    assert found.trace is not None
    if found.why_once or found.plan is None:
        return f"its launch {found.why_once}"
    if is_rehearsed(request.devices[0]):
        return "ricci.sanitize checks its launches"
    if found.plan.uses_variables:
        return "its kernels use their module's variables, which must be ordered with Ricci's other work"
    if not all(isinstance(array, jax.Array) for array, _ in found.trace.outside):
        return "its launch uses an array that is not JAX's. Pass that as an argument"
    if request.is_eager and len(found.sites) >= _MAX_EAGER_SITES and _numbers(request) not in found.sites:
        return "its numbers keep changing"
    return None


def _numbers(request: Request) -> tuple[object, ...]:
    return *request.devices, *(repr(request.leaves[at]) for at in request.variant.numbers)


def _number(*description: object) -> int:
    """From what the call does, so that a program from another process finds only its own."""
    return int.from_bytes(hashlib.sha256(repr(description).encode()).digest()[:8], "little") >> 1


def _with_plans(request: Request, found: Specialization) -> _handler.Site:
    if (key := _numbers(request)) not in found.sites:
        traced, count = found.trace, len(request.forms)
        assert traced is not None
        # The JAX arrays that the launch closes over become arguments too.
        buffers = [*traced.buffers[:count], *(use for _, use in traced.outside), *traced.buffers[count:]]
        inputs, traced = count + len(traced.outside), dataclasses.replace(traced, buffers=buffers, outside=[])
        traces = [traced if each is traced.device else traced.on(each) for each in request.devices]
        plans = [each.plan(range(inputs, len(buffers))) for each in traces]
        steps = [(step.name, step.shape) for step in traced.steps]
        number = _number(request.variant.name, request.forms, buffer_forms(found), steps, key[len(traces) :])
        alarm = next((each.__self__.address for each in found.checks), 0)  # the language's record of wrong indices
        found.sites[key] = _handler.Site(number, plans, request.leaves, inputs, found.checks, alarm, None)
    return found.sites[key]  # type: ignore[no-any-return]


def _as_bytes(number: Any) -> tuple[Any, Any]:
    """An operand and its true dtype. JAX would narrow Python's own numbers."""
    if isinstance(number, int | float):
        held = np.array([number], "float64" if isinstance(number, float) else "int64" if number < 0 else "uint64")
        return held.view("uint8"), held.dtype
    return number, number.dtype


def _with_python(request: Request, late: tuple[int, ...], dtypes: tuple[Any, ...]) -> _handler.Site:
    variant = request.variant
    fixed = [None if at in late or at in variant.arrays else each for at, each in enumerate(request.leaves)]
    key = request.forms, tuple(request.outputs), late, dtypes, tuple(repr(fixed[at]) for at in variant.numbers)
    sites = variant.frameworks.setdefault("JAX", {})
    if key not in sites:
        function = functools.partial(_run, variant, request.forms, request.outputs, fixed, late, dtypes)
        sites[key] = _handler.Site(_number(variant.name, key), [], (), 0, (), 0, function)
    return sites[key]  # type: ignore[no-any-return]


def _run(
    variant: Variant,
    forms: Sequence[Form],
    outputs: Sequence[Form],
    fixed: Sequence[Any],
    late: Sequence[int],
    dtypes: Sequence[Any],
    index: int,
    stream: int,
    arguments: list[int],
    results: list[int],
) -> None:
    on = device("cpu" if index < 0 else index)
    places = zip([*arguments[: len(forms)], *results], [*forms, *outputs], strict=False)
    buffers = [_reading.array_at(Array, on, address, form.shape, form.dtype) for address, form in places]
    leaves = variant.with_arrays(fixed, buffers)
    with on, _reading.stream_with_handle(on, stream):
        for at, dtype, address in zip(late, dtypes, arguments[len(forms) :], strict=True):
            leaves[at] = _reading.array_at(Array, on, address, (), dtype).numpy().item()
        found = variant.specialize(on, forms, leaves)
        if found.outputs != outputs:
            raise ArgumentError(
                f"{variant.name}: `outputs` gives other shapes than when JAX traced it. Trace it again."
            )
        if found.plan is None:
            found.direct(buffers, leaves)
        else:
            trace.run(found.plan, buffers, leaves)
    for check in found.checks:
        check()
