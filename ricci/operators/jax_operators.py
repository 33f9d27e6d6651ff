"""An operator in JAX: which of its arguments are numbers, where it runs, and its gradient."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from ricci._base.lazy import imported
from ricci._core.device.device import Device, device
from ricci.errors import ArgumentError
from ricci.operators import jax_sites
from ricci.operators.arrangement import ARRAY
from ricci.operators.forms import Form, form_of
from ricci.operators.libraries import Library, host_device
from ricci.operators.variant import Unknown, Variant
from ricci.tracing import scalars

jax: Any = imported("jax")
jnp = jax.numpy
_REF = getattr(jax, "Ref", ())


class _Jax(Library):
    name = "JAX"

    def choose(self, find: Callable[[list[Any]], Variant], pattern: list[Any], leaves: list[Any]) -> Variant:
        """`jit` makes numbers into arrays without axes, so the launch must show which of those are numbers."""
        for at, leaf in enumerate(leaves):
            if pattern[at] is ARRAY and not isinstance(leaf, (jax.Array, jax.core.Tracer, _REF)):
                leaves[at] = jnp.asarray(leaf)
        plain = [at for at, kind in enumerate(pattern) if kind is ARRAY and _may_be_number(leaves[at])]
        weak = [at for at in plain if jax.typeof(leaves[at]).weak_type]
        choices = [each for each in (weak, [], plain) if len(each) < pattern.count(ARRAY)]
        if not plain or len(choices) == 1:
            return find(pattern)
        fallback, errors = None, []
        for numbers in dict.fromkeys(map(tuple, choices)):
            variant = find([_kind(leaves[at]) if at in numbers else kind for at, kind in enumerate(pattern)])
            try:
                if _request(variant, leaves).found is not None:
                    return variant
                fallback = fallback or variant
            except Exception as error:
                errors.append(error)
        if fallback is None:
            raise errors[0]
        return fallback

    def call(self, variant: Variant, leaves: tuple[Any, ...]) -> Sequence[Any]:
        changed = [variant.arrays[index] for index in variant.mutated]
        for at in changed:
            if not isinstance(leaves[at], _REF):
                raise ArgumentError(
                    f"{variant.name} changes `{variant.labels[at]}`, but a JAX array is read-only. "
                    "Pass jax.new_ref(array), or return the new value as an output."
                )
        request = _request(variant, leaves)
        values = [each[...] if isinstance(each, _REF) else each for each in leaves]
        results = jax_sites.call(request, values) if request.is_eager else _differentiable(request, values)
        for at, value in zip(changed, results[len(request.outputs) :], strict=True):
            leaves[at][...] = value
        return results[: len(request.outputs)]


LIBRARY = _Jax()


def _may_be_number(value: Any) -> bool:
    return not isinstance(value, _REF) and value.shape == () and jnp.issubdtype(value.dtype, jnp.number)


def _kind(value: Any) -> type:
    return int if jnp.issubdtype(value.dtype, jnp.integer) else float


def _is_held_by_jax(value: Any) -> bool:
    return isinstance(value, jax.Array | jax.core.Tracer)


def _devices(arrays: Sequence[Any]) -> list[Device]:
    concrete = [each for each in arrays if not isinstance(each, (jax.core.Tracer, _REF))]
    chosen = next(iter(concrete[0].devices())) if concrete else jax.config.jax_default_device
    platform = getattr(chosen, "platform", chosen) or jax.default_backend()
    if platform == "cpu":
        return [host_device("JAX")]
    return [device(each.local_hardware_id) for each in jax.local_devices(backend=platform)]


def _request(variant: Variant, leaves: Sequence[Any]) -> jax_sites.Request:
    arrays = [leaves[at] for at in variant.arrays]
    devices, forms = _devices(arrays), tuple(map(form_of, arrays))
    if not all(isinstance(extent, int) for form in forms for extent in form.shape):
        raise ArgumentError(f"{variant.name} needs shapes that are known when JAX traces it. Export it for each.")
    known = variant.with_arrays(leaves, [None] * len(arrays))
    unknown = [at for at in variant.numbers if _is_held_by_jax(leaves[at])]
    for at in unknown:
        known[at] = Unknown(variant.pattern[at])
    try:
        found = variant.rehearse(devices[0], forms, known)
        outputs = found.outputs
    except scalars.NeedsValue:
        found, outputs = None, _outputs_without_values(variant, forms, known, unknown)
    is_eager = not any(isinstance(each, jax.core.Tracer) for each in leaves)
    return jax_sites.Request(variant, devices, forms, known, found, outputs, is_eager)


def _outputs_without_values(
    variant: Variant, forms: Sequence[Form], leaves: Sequence[Any], unknown: Sequence[int]
) -> list[Form]:
    symbols = list(leaves)
    for at in unknown:
        symbols[at] = scalars.scalar(variant.pattern[at](), operator.itemgetter(at), None)
    try:
        return variant.output_forms(symbols, forms)
    except scalars.NeedsValue:
        raise ArgumentError(
            f"{variant.name}: its outputs depend on a number that JAX is tracing. Name it in jit's static_argnums."
        ) from None


def _varying_axes(value: Any) -> frozenset[Any]:
    """The axes of a `shard_map` along which the value differs."""
    kind = jax.typeof(value)
    return frozenset(kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else getattr(kind, "vma", ()))


def _varied(value: Any, axes: frozenset[Any]) -> Any:
    if not (missing := tuple(axes - _varying_axes(value))):
        return value
    return jax.lax.pcast(value, missing, to="varying") if hasattr(jax.lax, "pcast") else jax.lax.pvary(value, missing)


def _differentiable(request: jax_sites.Request, leaves: Sequence[Any]) -> list[Any]:
    variant, count = request.variant, len(request.outputs)
    assert variant.results is not None
    saved = variant.results.saved
    positions = [at for at, each in enumerate(leaves) if _is_held_by_jax(each)]
    static = [None if at in positions else each for at, each in enumerate(leaves)]
    axes = frozenset().union(*(_varying_axes(leaves[at]) for at in positions))

    def with_operands(operands: Sequence[Any]) -> list[Any]:
        given = dict(zip(positions, operands, strict=True))
        return [given.get(at, each) for at, each in enumerate(static)]

    def launch(*operands: Any) -> list[Any]:
        return [_varied(each, axes) for each in jax_sites.call(request, with_operands(operands))]

    function = jax.custom_vjp(launch)

    def forward(*primals: Any) -> tuple[list[Any], Any]:
        operands = [each.value for each in primals]
        results: list[Any] = function(*operands)
        return results, (operands, results[:count])

    def backward(residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        operands, outputs = residuals
        grads = [
            (None if at in saved else jnp.zeros_like(output)) if _is_zero(each) else each
            for at, (each, output) in enumerate(zip(cotangents, outputs, strict=False))
        ]
        gradients = variant.gradients(grads, outputs, with_operands(operands))
        return tuple(
            _varied(jnp.asarray(gradients[at], x.dtype), axes)
            if gradients[at] is not None and jnp.issubdtype(x.dtype, jnp.inexact)
            else None
            for at, x in zip(positions, operands, strict=True)
        )

    function.defvjp(forward, backward, symbolic_zeros=True)
    return list(function(*[_varied(leaves[at], axes) for at in positions]))


def _is_zero(cotangent: Any) -> bool:
    return isinstance(cotangent, jax.custom_derivatives.SymbolicZero) or cotangent.dtype == jax.dtypes.float0
