"""A fused Adam update."""

from __future__ import annotations

import functools
import math

from ricci import dtypes
from ricci.dtypes import Element
from ricci.errors import ArgumentError
from ricci.ptx.builder import Address, Builder, Register
from ricci.runtime.kernel import Kernel
from ricci.templates import reports
from ricci.templates._adam import GOLDEN, AdamBinder
from ricci.templates.elements import FLOATS, NUMBERS, compute_type, convert, element_for
from ricci.templates.elementwise import Argument, Elementwise, scalar_dtype

_F16, _BF16, _F32, _F64 = FLOATS
_I64, _U32, _U64 = (dtypes.BY_SHORT[short] for short in ("i64", "u32", "u64"))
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
    graph, `step` must be an array. The other four may be lists of arrays.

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


class Adam(AdamBinder, Elementwise):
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
        if schedule:
            arguments.append(Argument("report", _U64))
        elif moments is _BF16:
            arguments.append(Argument("dither", _U32))
        prepare = functools.partial(_coefficients_on_device, scalar, *schedule) if schedule else None
        super().__init__("adam", arguments, functools.partial(_update, scalar, moments), prepare)
        self._arguments = [*arrays, "step"]

    def _restricted(self, kernel: Kernel) -> Kernel:
        if not any(each.name == "step" and each.is_array for each in self._parameters):
            kernel._keep_out_of_graphs(
                "adam: step is a number, so each replay of this graph would repeat that step's bias correction. "
                "Pass an array of one element, and add 1 to it inside the graph."
            )
        return kernel

    def _variant(self, exp_avg: int, step: int, lr: int) -> tuple[Adam, bool]:
        """The kernel for arrays of these dtype codes, and whether it takes a dither. A number has the code 0."""
        if exp_avg == _F16.code:
            raise ArgumentError(
                "adam: exp_avg is float16, in which the squares of small gradients become 0 and the steps explode. "
                "Make both moments float32; the weights can stay as they are."
            )
        (element,) = self._dtypes()
        moments = element if exp_avg == element.code else _F32
        if not (step or lr):
            return _adam(element, moments, None), moments is _BF16
        schedule = _scheduled("step", step, _STEPS, _I64), _scheduled("lr", lr, FLOATS, scalar_dtype(element))
        return _adam(element, moments, schedule), False


_adam = functools.cache(Adam)


def _scheduled(name: str, code: int, allowed: tuple[Element, ...], as_number: Element) -> Argument:
    if not code:
        return Argument(name, as_number)
    element = dtypes.BY_CODE.get(code)
    if element is None or element not in allowed:
        raise ArgumentError(
            f"adam: {name} is an array of {element.name if element else 'another dtype'}. "
            f"Use one of {', '.join(each.name for each in allowed)}."
        )
    return Argument(name, element, reads=True, is_single=True)


def _coefficients_on_device(
    scalar: Element, step: Argument, lr: Argument, k: Builder, given: dict[str, Register]
) -> dict[str, Register]:
    type = compute_type(scalar)
    remaining = k.compute("mov.s64", convert(k, given["step"], step.element, _I64), name="remaining")
    dither = k.compute("shr.u32", k.compute("mul.lo.u32", k.compute("cvt.u32.u64", remaining), GOLDEN), 16)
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
    k.comment("A step or a rate that the host would refuse changes nothing, and is reported.")
    is_finite = k.compute(f"setp.lt.and.{type}", rate, k.constant(type, math.inf), counts)
    with k.if_(~k.compute(f"setp.ge.and.{type}", rate, 0, is_finite)):
        is_first = k.compute("setp.eq.b32", k.compute("or.b32", k.special("tid.x"), k.special("ctaid.x")), 0)
        problem = k.compute("selp.u32", reports.BAD_RATE, reports.BAD_STEP, counts)
        k.emit("st.volatile.u32", Address(given["report"]), problem, when=is_first)
        k.emit("ret")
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
