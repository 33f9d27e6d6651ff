"""An operator in PyTorch: its registration with the dispatcher, its gradient, and autocast."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from ricci._base.lazy import imported
from ricci._base.locks import Lock
from ricci._core.device.device import Device, device
from ricci.errors import ArgumentError
from ricci.operators import _calls
from ricci.operators._autograd import Methods, apply_node
from ricci.operators.arrangement import ARRAY, Constant
from ricci.operators.definition import Definition
from ricci.operators.forms import Form, form_of
from ricci.operators.libraries import Library, Maker, host_device
from ricci.operators.variant import Variant
from ricci.tracing.guards import Guard, Test
from ricci.tracing.placeholders import ALIGNMENT

torch: Any = imported("torch")
forward_ad: Any = imported("torch.autograd.forward_ad")
_allocators = torch._C._dynamo.guards  # Inductor's, which take half the time of `torch.empty_like`
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NARROW = (torch.float16, torch.bfloat16)
_names: dict[Definition, tuple[str, str]] = {}  # PyTorch keeps an operator for good, so each needs a name of its own
_lock = Lock()

_calls.watch_torch(
    (
        torch._C._len_torch_dispatch_stack,
        torch._C._is_torch_function_mode_enabled,
        torch._C._is_tracing,
        torch._C._are_functorch_transforms_active,
    ),
    (
        Guard(Test.ITEM, vars(torch.autograd.profiler), "_is_profiler_enabled", False),
        Guard(Test.ITEM, vars(forward_ad), "_current_level", -1),
    ),
    torch.is_grad_enabled,
)


class _Torch(Library):
    name = "PyTorch"

    def call(self, variant: Variant, leaves: tuple[Any, ...]) -> Sequence[Any]:
        if torch._C._is_any_autocast_enabled():
            leaves = _autocast(variant, leaves)
        tensors = [leaves[at] for at in variant.arrays]
        if _calls.torch_is_unwatched() and all(map(self.may_bypass, tensors)):
            if not _needs_gradient(tensors):
                return variant.run(leaves, self)
            _learn_results(variant, leaves)
            return list(_gradient(variant).eagerly(*leaves))
        operator = registered(variant, leaves)
        if torch._C._are_functorch_transforms_active() and operator.count:
            return list(_gradient(variant).transformable.apply(operator.call, *leaves))
        return operator.call(leaves)

    def device_of(self, array: Any) -> Device:
        if array.device.type not in ("cuda", "cpu") or array.layout is not torch.strided or array.is_nested:
            layout = "nested" if array.is_nested else array.layout
            raise ArgumentError(f"An operator got a {layout} tensor on {array.device}. Pass a dense one on a GPU.")
        return device(array.device.index) if array.device.type == "cuda" else host_device(self.name)

    def maker(self, form: Form, on: Device) -> Maker:
        if on._driver.uses_host_memory:
            return functools.partial(_allocators._empty_strided_cpu, form.shape, _strides(form), _dtype(form))
        general = functools.partial(torch.empty, form.shape, dtype=_dtype(form), device=torch.device("cuda", on.index))
        args = form.shape, _strides(form), _dtype(form)
        return _calls.QuickMaker(_allocators._empty_strided_cuda, args, general, torch._C._cuda_getDevice, on.index)

    def dense(self, array: Any) -> Any:
        if array.is_contiguous() and not (array.data_ptr() % ALIGNMENT or array.is_conj() or array.is_neg()):
            return array
        return array.detach().clone(memory_format=torch.contiguous_format)

    def write_back(self, array: Any, copy: Any) -> None:
        array.detach().copy_(copy)

    def differentiator(self, variant: Variant) -> Callable[..., Sequence[Any]]:
        return _gradient(variant).eagerly

    def may_bypass(self, array: Any) -> bool:
        return type(array) in _PLAIN and not array.is_meta


LIBRARY = _Torch()


def _dtype(form: Form) -> Any:
    dtype = getattr(torch, form.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise ArgumentError(f"An operator's output is {form.dtype}, which PyTorch does not have. Use another dtype.")
    return dtype


def _strides(form: Form) -> tuple[int, ...]:
    return tuple(math.prod(max(each, 1) for each in form.shape[at + 1 :]) for at in range(form.ndim))


def _needs_gradient(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def _learn_results(variant: Variant, leaves: Sequence[Any]) -> None:
    if variant.results is None:
        variant.output_forms(leaves, [form_of(leaves[at]) for at in variant.arrays])


def _state(variant: Variant) -> dict[object, Any]:
    return variant.frameworks.setdefault(LIBRARY.name, {})  # type: ignore[no-any-return]


def _autocast(variant: Variant, leaves: tuple[Any, ...]) -> tuple[Any, ...]:
    """Autocast chooses the dtypes that reach an operator. If its launch refuses them, they are made all alike."""
    tensors = [leaves[at] for at in variant.arrays]
    kind = tensors[0].device.type
    if kind not in ("cuda", "cpu") or not torch.is_autocast_enabled(kind):
        return leaves
    given, narrow = tuple(each.dtype for each in tensors), torch.get_autocast_dtype(kind)
    if (wanted := _state(variant).get((given, narrow))) is None:
        casts = [at not in variant.mutated and each in (*_NARROW, torch.float32) for at, each in enumerate(given)]
        alike = [
            tuple(to if may else each for each, may in zip(given, casts, strict=True)) for to in (torch.float32, narrow)
        ]
        wanted = next((each for each in dict.fromkeys([given, *alike]) if _accepts(variant, leaves, each)), None)
        wanted = given if wanted is None else _state(variant).setdefault((given, narrow), wanted)
    return tuple(variant.with_arrays(leaves, [each.to(to) for each, to in zip(tensors, wanted, strict=True)]))


def _accepts(variant: Variant, leaves: Sequence[Any], dtypes: Sequence[Any]) -> bool:
    tensors = [leaves[at] for at in variant.arrays]
    with contextlib.suppress(Exception), torch.utils._python_dispatch._disable_current_modes():
        forms = [form_of(Form(tuple(map(_hint, x.shape)), to)) for x, to in zip(tensors, dtypes, strict=True)]
        variant.rehearse(variant.device_of(tensors, LIBRARY), forms, list(map(_hint, leaves)))
        return True
    return False


def _hint(value: Any) -> Any:
    """The value that a symbol has in this call. Asking does not tie the compiled graph to it."""
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat) else value


class _Gradient:
    """A variant's `autograd.Function`s. Their first argument computes the outputs from the leaves."""

    def __init__(self, variant: Variant) -> None:
        assert variant.results is not None
        self.variant, self.blank = variant, [each.value if type(each) is Constant else None for each in variant.pattern]
        reads, saved, count = variant.definition.backward_reads, variant.results.saved, len(variant.results.labels)
        leaves = [at for at in variant.arrays if reads(2 + len(saved) + variant.owners[at])]
        outputs = [at for at in range(count) if reads(2 + saved.index(at) if at in saved else 1)]
        run = functools.partial(variant.run, library=LIBRARY)
        methods = Methods(variant, run, torch.zeros, self.blank, leaves, outputs)

        def define(**more: Any) -> Any:
            members = {name: staticmethod(each) for name, each in {**more, "backward": methods.backward}.items()}
            return type(variant.name, (torch.autograd.Function,), members)

        self.function = define(forward=methods.forward)
        self.function._backward_cls.methods, self.function._backward_cls.apply = methods, apply_node
        # torch.func needs this slower form.
        self.transformable = define(
            forward=lambda compute, *leaves: tuple(compute(leaves)),
            setup_context=lambda context, inputs, output: methods.save(context, inputs[1:], output),
        )
        self.transformable.generate_vmap_rule = True
        # The Python around `apply` only looks for torch.func, which an eager call has done already.
        self.eagerly = functools.partial(vars(torch._C._FunctionBase)["apply"].__get__(None, self.function), None)
        if variant.mutated:
            self.eagerly = functools.partial(self.checked, self.eagerly)

    def checked(self, apply: Callable[..., Any], *leaves: Any) -> Any:
        for at in (self.variant.arrays[index] for index in self.variant.mutated):
            if leaves[at].requires_grad:
                raise ArgumentError(
                    f"{self.variant.name} changes `{self.variant.labels[at]}`, which requires a gradient. "
                    "Call it under torch.no_grad(), or return the new value as an output."
                )
        return apply(*leaves)


def _gradient(variant: Variant) -> _Gradient:
    state = _state(variant)
    return state.get(_Gradient) or state.setdefault(_Gradient, _Gradient(variant))  # type: ignore[no-any-return]


class Registered:
    """A variant in the dispatcher. Its arguments are the tensors and the numbers, and it returns every output."""

    def __init__(self, variant: Variant) -> None:
        assert variant.results is not None
        self.variant, self.count, self.saved = variant, len(variant.results.labels), variant.results.saved
        self.positions = sorted([*variant.arrays, *variant.numbers])
        namespace, word, overload = _unused_name(variant)
        name = f"{word}.{overload}" if overload else word
        self.library: Any = torch.library.Library(namespace, "FRAGMENT")
        self.library.define(f"{name}{self.signature()}", tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(getattr(getattr(torch.ops, namespace), word), overload or "default")
        self.library.impl(name, self.run, "CompositeExplicitAutograd")
        self.library.impl(name, self.differentiate, "Autograd", with_keyset=True)
        torch.library.register_fake(self.overload, self.fake, lib=self.library)
        torch.library.register_vmap(self.overload, self.vmap, lib=self.library)

    def signature(self) -> str:
        variant, parameters = self.variant, []
        mutated = [variant.arrays[index] for index in variant.mutated]
        for at in self.positions:
            kind = {ARRAY: f"Tensor(a{at}!)" if at in mutated else "Tensor", int: "SymInt", float: "float"}
            label = variant.labels.get(at, "")
            name = label if re.fullmatch(r"[a-z]\w*", label, re.ASCII) and label != "self" else f"_{at}"
            parameters.append(f"{kind[variant.pattern[at]]} {name}")
        results = ", ".join(["Tensor"] * self.count)
        return f"({', '.join(parameters)}) -> {results if self.count == 1 else f'({results})'}"

    def leaves(self, args: Sequence[Any]) -> tuple[Any, ...]:
        leaves = _gradient(self.variant).blank.copy()
        for at, value in zip(self.positions, args, strict=True):
            leaves[at] = value
        return tuple(leaves)

    def packed(self, outputs: Sequence[Any]) -> Any:
        return outputs[0] if self.count == 1 else tuple(outputs) or None

    def unpacked(self, result: Any) -> Sequence[Any]:
        return [result] if self.count == 1 else result or ()

    def call(self, leaves: Sequence[Any]) -> Sequence[Any]:
        return self.unpacked(self.overload(*[leaves[at] for at in self.positions]))

    def run(self, *args: Any) -> Any:
        return self.packed(self.variant.run(self.leaves(args), LIBRARY))

    def fake(self, *args: Any) -> Any:
        leaves = self.leaves(args)
        tensors = [leaves[at] for at in self.variant.arrays]
        forms = self.variant.output_forms(leaves, list(map(form_of, tensors)))
        return self.packed([tensors[0].new_empty(each.shape, dtype=_dtype(each)) for each in forms])

    def differentiate(self, keys: Any, *args: Any) -> Any:
        def compute(leaves: Sequence[Any]) -> Sequence[Any]:
            with torch._C._AutoDispatchBelowAutograd():
                below = keys & torch._C._after_autograd_keyset
                return self.unpacked(self.overload.redispatch(below, *[leaves[at] for at in self.positions]))

        leaves, gradient = self.leaves(args), _gradient(self.variant)
        tensors = [leaves[at] for at in self.variant.arrays]
        has_tangents = forward_ad._current_level >= 0 and any(
            forward_ad.unpack_dual(each).tangent is not None for each in tensors
        )
        if not (has_tangents or _needs_gradient(tensors)):
            return self.packed(compute(leaves))
        outputs = gradient.checked(functools.partial(gradient.function.apply, compute), *leaves)
        return self.packed([each.detach() if at in self.saved else each for at, each in enumerate(outputs)])

    def vmap(self, info: Any, axes: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        """A launch knows nothing of the extra axis, so it runs once for each slice."""
        variant = self.variant
        for at in (variant.arrays[index] for index in variant.mutated):
            if axes[self.positions.index(at)] is None:
                raise ArgumentError(f"{variant.name} changes `{variant.labels[at]}`, so vmap must map over that too.")
        pairs = list(zip(args, axes, strict=True))
        if info.batch_size:
            slices = ([x if axis is None else x.select(axis, at) for x, axis in pairs] for at in range(info.batch_size))
            outputs = list(
                map(torch.stack, zip(*(self.unpacked(self.overload(*each)) for each in slices), strict=True))
            )
        else:
            models = self.unpacked(self.fake(*[x if axis is None else x.sum(axis, dtype=x.dtype) for x, axis in pairs]))
            outputs = [each.new_empty(0, *each.shape) for each in models]
        return self.packed(outputs), self.packed([0] * self.count)


def _unused_name(variant: Variant) -> tuple[str, str, str]:
    """The namespace, the name and the overload.

    An operator's first variant is its default overload. The others' names follow from their arguments, so that an
    exported program finds them in another process.
    """
    overload = ""
    if variant.definition not in _names:
        namespace, _, word = variant.name.rpartition("::")
        namespace, word = (re.sub(r"\W|^(?=[\d_])", "x", each, flags=re.ASCII) for each in (namespace or "ricci", word))
        names = (f"{word}_{count}" if count > 1 else word for count in itertools.count(1))
        _names[variant.definition] = namespace, next(x for x in names if not hasattr(getattr(torch.ops, namespace), x))
    namespace, name = _names[variant.definition]
    while hasattr(getattr(getattr(torch.ops, namespace), name, None), overload or "default"):
        overload = "v" + hashlib.sha256(f"{overload}{variant.pattern}".encode()).hexdigest()[:8]
    return namespace, name, overload


def registered(variant: Variant, leaves: Sequence[Any]) -> Registered:
    state = _state(variant)
    if Registered not in state:
        _learn_results(variant, leaves)
        with _lock:
            state[Registered] = state.get(Registered) or Registered(variant)
    return state[Registered]  # type: ignore[no-any-return]
