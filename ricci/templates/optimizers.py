"""A fused Adam update."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any

from ricci._wording import describe, suggestion
from ricci.dtypes import Element
from ricci.errors import ArgumentError
from ricci.ptx.builder import Builder, Register
from ricci.templates.elements import FLOATS, element_for, held_type
from ricci.templates.elementwise import Argument, Elementwise, scalar_for
from ricci.templates.template import Bound

_DEFAULTS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "decoupled": False}
# The host works these out in double precision.
_COEFFICIENTS = ("step_size", "gain1", "beta2", "gain2", "correction", "eps", "penalty", "shrink")


def adam(dtype: object = "float32") -> Adam:
    """`adam(dtype)(param, grad, exp_avg, exp_avg_sq, step, **options)` takes one step, counted from 1.

    The options are `lr=1e-3`, `betas=(0.9, 0.999)`, `eps=1e-8` and `weight_decay=0`, as in `torch.optim.Adam`,
    and `decoupled=True` for `AdamW`.
    """
    return _adam(element_for("adam", dtype, FLOATS))


class Adam(Elementwise):
    def __init__(self, element: Element) -> None:
        arrays = ("param", "grad", "exp_avg", "exp_avg_sq")
        arguments = [Argument(name, element, reads=True, writes=name != "grad") for name in arrays]
        arguments += [Argument(name, scalar_for(element)) for name in _COEFFICIENTS]
        super().__init__("adam", arguments, functools.partial(_update, held_type(element)))
        self._arguments = [*arrays, "step"]

    def bind(self, *args: Any, **options: Any) -> Bound:
        for name in options:
            if name not in _DEFAULTS:
                remedy = suggestion(name, _DEFAULTS) or f" Its options are {', '.join(_DEFAULTS)}."
                raise ArgumentError(f"adam has no option {name!r}.{remedy}")
        self._check_count(args)
        *arrays, step = args
        return self._bind(*arrays, *_coefficients(step, **_DEFAULTS | options))


_adam = functools.cache(Adam)


def _coefficients(step: Any, lr: Any, betas: Any, eps: Any, weight_decay: Any, decoupled: Any) -> tuple[float, ...]:
    if not isinstance(decoupled, bool):
        raise ArgumentError(f"adam: decoupled is {describe(decoupled)}. Pass True or False.")
    if isinstance(step, bool) or not isinstance(step, numbers.Integral) or not 1 <= int(step) < 2**63:
        raise ArgumentError(f"adam: step is {describe(step)}. Pass an integer that counts from 1.")
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ArgumentError(f"adam: betas is {describe(betas)}. Pass two numbers, such as (0.9, 0.999).")
    beta1, beta2 = (_bounded("a beta", each, 1) for each in betas)
    lr, eps, weight_decay = _bounded("lr", lr), _bounded("eps", eps), _bounded("weight_decay", weight_decay)
    penalty, shrink = (0, 1 - lr * weight_decay) if decoupled else (weight_decay, 1)
    step_size, correction = lr / (1 - beta1 ** int(step)), 1 / math.sqrt(1 - beta2 ** int(step))
    return step_size, 1 - beta1, beta2, 1 - beta2, correction, eps, penalty, shrink


def _bounded(name: str, value: Any, limit: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < limit:
        raise ArgumentError(f"adam: {name} is {describe(value)}. Pass a number that is 0 or more, and below {limit}.")
    return float(value)


def _update(type: str, k: Builder, **given: Register) -> list[Register]:
    add_product, multiply, subtract = (functools.partial(k.compute, f"{op}.rn.{type}") for op in ("fma", "mul", "sub"))
    param, grad, mean = given["param"], given["grad"], given["exp_avg"]
    # Without weight decay, an infinite parameter must not spoil its moments.
    has_penalty = k.compute(f"setp.ne.{type}", given["penalty"], 0)
    grad = k.compute(f"selp.{type}", add_product(given["penalty"], param, grad), grad, has_penalty)
    mean = add_product(given["gain1"], subtract(grad, mean), mean)
    square = add_product(multiply(given["gain2"], grad), grad, multiply(given["beta2"], given["exp_avg_sq"]))
    denominator = add_product(k.compute(f"sqrt.rn.{type}", square), given["correction"], given["eps"])
    change = k.compute(f"div.rn.{type}", multiply(given["step_size"], mean), denominator)
    return [subtract(multiply(param, given["shrink"]), change), mean, square]
