"""A fused Adam update."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any

from ricci import dtypes
from ricci._base.wording import describe, suggestion
from ricci._core.memory import transfer
from ricci.dtypes import Element
from ricci.errors import ArgumentError
from ricci.ptx.builder import Builder, Register
from ricci.runtime.kernel import Kernel
from ricci.templates.elements import FLOATS, NUMBERS, compute_type, convert, element_for
from ricci.templates.elementwise import Argument, Elementwise, scalar_dtype
from ricci.templates.template import BoundCall

_DEFAULTS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "decoupled": False}
_F16, _BF16, _F32, _F64 = FLOATS
_I64, _U32 = dtypes.BY_SHORT["i64"], dtypes.BY_SHORT["u32"]
_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio, whose multiples spread evenly
# Narrower types stop counting within a run: bfloat16 at 256, and int16 at 32,767.
_STEPS = tuple(each for each in NUMBERS if each.size >= 4)
# The host works these out in double precision.
_COEFFICIENTS = ("step_size", "gain1", "beta2", "gain2", "correction", "eps", "penalty", "shrink")
# Where `step` or `lr` is an array, the kernel works them out from those two and these.
_CONSTANTS = ("gain1", "beta2", "gain2", "eps", "penalty", "decay")


def adam(dtype: object = "float32") -> Adam:
    """Makes a kernel that takes one step of Adam or AdamW.

    A call's options are `lr=1e-3`, `betas=(0.9, 0.999)`, `eps=1e-8` and `weight_decay=0`, as in `torch.optim.Adam`, and
    `decoupled=True` for AdamW. `step` and `lr` may be arrays of one element, which the kernel reads when it runs. In a
    graph, `step` must be an array.

    Parameters
    ----------
    dtype : dtype or str
        The float type of `param` and `grad`. The moments are float32, or of `dtype` unless that is float16.

    Returns
    -------
    Template
        Call it with `(param, grad, exp_avg, exp_avg_sq, step, **options)`. `step` counts from 1.
    """
    element = element_for("adam", dtype, FLOATS)
    return _adam(element, _F32 if element is _F16 else element, None)


class Adam(Elementwise):
    """One of Adam's kernels. `bind` picks whichever suits its arguments.

    `schedule` has the arguments `step` and `lr`, if the kernel takes those in place of finished coefficients.
    """

    def __init__(self, element: Element, moments: Element, schedule: tuple[Argument, Argument] | None) -> None:
        scalar = scalar_dtype(element)
        arrays = {"param": element, "grad": element, "exp_avg": moments, "exp_avg_sq": moments}
        arguments = [Argument(name, each, reads=True, writes=name != "grad") for name, each in arrays.items()]
        arguments += [
            *(schedule or ()),
            *(Argument(name, scalar) for name in (_CONSTANTS if schedule else _COEFFICIENTS)),
        ]
        if moments is _BF16 and not schedule:
            arguments.append(Argument("dither", _U32))
        prepare = functools.partial(_coefficients_on_device, scalar, *schedule) if schedule else None
        super().__init__("adam", arguments, functools.partial(_update, scalar, moments), prepare)
        self._arguments = [*arrays, "step"]

    def _load(self) -> Kernel:
        kernel = super()._load()
        if not any(each.name == "step" and each.is_array for each in self._parameters):
            kernel._keep_out_of_graphs(
                "adam: step is a number, so each replay of this graph would repeat that step's bias correction. "
                "Pass an array of one element, and add 1 to it inside the graph."
            )
        return kernel

    def bind(self, *args: Any, **options: Any) -> BoundCall:
        for name in options:
            if name not in _DEFAULTS:
                remedy = suggestion(name, _DEFAULTS) or f" Its options are {', '.join(_DEFAULTS)}."
                raise ArgumentError(f"adam has no option {name!r}.{remedy}")
        self._check_count(args)
        *arrays, step = args
        options = _DEFAULTS | options
        lr: Any = options.pop("lr")
        beta1, beta2, eps, penalty, decay = _checked_options(**options)
        (element,) = self._dtypes()
        moments = _moments_of(arrays[2], element)
        step_array, lr_array = _as_array("step", step, _STEPS), _as_array("lr", lr, FLOATS)
        step, lr = step if step_array else _checked_step(step), lr if lr_array else _bounded("lr", lr)
        if step_array or lr_array:
            schedule = step_array or Argument("step", _I64), lr_array or Argument("lr", scalar_dtype(element))
            scalars: tuple[Any, ...] = step, lr, 1 - beta1, beta2, 1 - beta2, eps, penalty, decay
            return _adam(element, moments, schedule)._bind(*arrays, *scalars)
        step_size, correction = lr / (1 - beta1**step), 1 / math.sqrt(1 - beta2**step)
        scalars = step_size, 1 - beta1, beta2, 1 - beta2, correction, eps, penalty, 1 - lr * decay
        if moments is _BF16:
            scalars += ((step * _GOLDEN % 2**32) >> 16,)
        return _adam(element, moments, None)._bind(*arrays, *scalars)


_adam = functools.cache(Adam)


def _moments_of(exp_avg: object, element: Element) -> Element:
    found = transfer.find_array(exp_avg, "adam, argument exp_avg")
    if found is not None and found.code == _F16.code:
        raise ArgumentError(
            "adam: exp_avg is float16, in which the squares of small gradients become 0 and the steps explode. "
            "Make both moments float32; the weights can stay as they are."
        )
    return element if found is not None and found.code == element.code else _F32


def _as_array(name: str, value: object, allowed: tuple[Element, ...]) -> Argument | None:
    """How the kernel takes `value`, if that is an array."""
    found = None if type(value) in (int, float) else transfer.find_array(value, f"adam, argument {name}")
    if found is None:
        return None
    element = dtypes.BY_CODE.get(found.code)
    if element is None or element not in allowed:
        raise ArgumentError(
            f"adam: {name} is an array of {element.name if element else 'another dtype'}. "
            f"Use one of {', '.join(each.name for each in allowed)}."
        )
    return Argument(name, element, reads=True, is_single=True)


def _checked_step(step: Any) -> int:
    if isinstance(step, bool) or not isinstance(step, numbers.Integral) or not 1 <= int(step) < 2**63:
        raise ArgumentError(f"adam: step is {describe(step)}. Pass an integer that counts from 1, or an array of one.")
    return int(step)


def _checked_options(betas: Any, eps: Any, weight_decay: Any, decoupled: Any) -> tuple[float, ...]:
    """The betas, eps, and the weight decay: first as added to the gradient, then as taken off the weight."""
    if not isinstance(decoupled, bool):
        raise ArgumentError(f"adam: decoupled is {describe(decoupled)}. Pass True or False.")
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ArgumentError(f"adam: betas is {describe(betas)}. Pass two numbers, such as (0.9, 0.999).")
    beta1, beta2 = (_bounded("a beta", each, 1) for each in betas)
    eps, weight_decay = _bounded("eps", eps), _bounded("weight_decay", weight_decay)
    return beta1, beta2, eps, *((0, weight_decay) if decoupled else (weight_decay, 0))


def _bounded(name: str, value: Any, limit: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < limit:
        raise ArgumentError(f"adam: {name} is {describe(value)}. Pass a number that is 0 or more, and below {limit}.")
    return float(value)


def _coefficients_on_device(
    scalar: Element, step: Argument, lr: Argument, k: Builder, given: dict[str, Register]
) -> dict[str, Register]:
    type = compute_type(scalar)
    remaining = k.compute("mov.s64", convert(k, given["step"], step.element, _I64), name="remaining")
    dither = k.compute("shr.u32", k.compute("mul.lo.u32", k.compute("cvt.u32.u64", remaining), _GOLDEN), 16)
    counts = k.compute("setp.ge.s64", remaining, 1)
    if step.element in FLOATS:
        counts = k.compute(
            "setp.eq.and.f64", convert(k, given["step"], step.element, _F64), convert(k, remaining, _I64, _F64), counts
        )
    k.comment("1 - beta**step, by squaring. Working with 1 - beta**n throughout, nothing cancels.")
    one = k.constant(type, 1)
    gains = [k.compute(f"mov.{type}", given[name]) for name in ("gain1", "gain2")]
    biases = [k.constant(type, 0, name) for name in ("bias1", "bias2")]
    with k.loop("power") as end:
        k.emit("bra", end, when=k.compute("setp.le.s64", remaining, 0))
        is_odd = k.compute("setp.ne.b64", k.compute("and.b64", remaining, 1), 0)
        for gain, bias in zip(gains, biases, strict=True):
            k.emit(f"fma.rn.{type}", bias, gain, k.compute(f"sub.rn.{type}", one, bias), bias, when=is_odd)
            k.emit(f"fma.rn.{type}", gain, gain, k.compute(f"sub.rn.{type}", one, gain), gain)
        k.emit("shr.s64", remaining, remaining, 1)
    rate = convert(k, given["lr"], lr.element, scalar)
    k.comment("A kernel cannot raise, so a step or a rate that the host would refuse gives NaN.")
    is_valid = k.compute(f"setp.ge.and.{type}", rate, 0, counts)
    rate = k.compute(f"selp.{type}", rate, k.constant(type, math.nan), is_valid)
    return given | {
        "dither": dither,
        "step_size": k.compute(f"div.rn.{type}", rate, biases[0]),
        "correction": k.compute(f"rcp.rn.{type}", k.compute(f"sqrt.rn.{type}", biases[1])),
        "shrink": k.compute(f"fma.rn.{type}", k.compute(f"neg.{type}", rate), given["decay"], one),
    }


def _update(scalar: Element, moments: Element, k: Builder, **given: Register) -> list[Register]:
    type = compute_type(scalar)
    add_product, multiply, subtract = (functools.partial(k.compute, f"{op}.rn.{type}") for op in ("fma", "mul", "sub"))
    param, grad = given["param"], given["grad"]
    mean, square = (convert(k, given[name], moments, scalar) for name in ("exp_avg", "exp_avg_sq"))
    # Without weight decay, an infinite parameter must not spoil its moments.
    has_penalty = k.compute(f"setp.ne.{type}", given["penalty"], 0)
    grad = k.compute(f"selp.{type}", add_product(given["penalty"], param, grad), grad, has_penalty)
    mean = add_product(given["gain1"], subtract(grad, mean), mean)
    square = add_product(multiply(given["gain2"], grad), grad, multiply(given["beta2"], square))
    denominator = add_product(k.compute(f"sqrt.rn.{type}", square), given["correction"], given["eps"])
    change = k.compute(f"div.rn.{type}", multiply(given["step_size"], mean), denominator)
    param = subtract(multiply(param, given["shrink"]), change)
    if moments is _BF16:
        return [param, *(_dithered(k, each, given["dither"]) for each in (mean, square))]
    return [param, *(convert(k, each, scalar, moments) for each in (mean, square))]


def _dithered(k: Builder, value: Register, dither: Register) -> Register:
    """Rounds to bfloat16, up or down as the step decides, so that it is right on average.

    Rounding to the nearest would lose any change below 0.2%, and a beta of 0.999 asks for 0.1%.
    """
    rounded = k.compute("and.b32", k.compute("add.u32", k.compute("mov.b32", value), dither), 0xFFFF0000)
    return k.compute("selp.b32", value, rounded, k.compute("setp.nan.f32", value, value))
