"""`Variant`: an operator for one arrangement of arguments, with its plans for each set of shapes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ricci._base.wording import callers_level, counted
from ricci._core.device.device import Device
from ricci._core.device.recorder import find_recorder
from ricci._core.memory import transfer
from ricci.errors import ArgumentError
from ricci.operators._calls import Call, Table, Validity
from ricci.operators.definition import Definition, Results
from ricci.operators.forms import Form, form_of
from ricci.operators.libraries import Library
from ricci.runtime.memory import Array
from ricci.tracing import _reading, guards, nests, scalars
from ricci.tracing._plan import Plan
from ricci.tracing.nests import Skeleton
from ricci.tracing.trace import Trace
from ricci.tracing.tracer import Tracer

ARRAY = Array  # in a pattern, like `int` and `float`; any other leaf is a `Constant`
_MAX_FAMILIES = 1024
_MAX_TRACES = 16  # for one set of shapes


class Constant(NamedTuple):
    kind: type  # so that True differs from a constant that equals it
    value: Any


class Unknown(NamedTuple):
    """A number whose value exists only when the work runs."""

    kind: type


@dataclasses.dataclass
class Specialization:
    outputs: list[Form]
    validity: Validity
    direct: Callable[[list[Any], Sequence[Any]], None]  # calls the user's launch on the buffers
    trace: Trace | None = None
    plan: Plan | None = None
    checks: tuple[Callable[[], None], ...] = ()
    sites: dict[object, Any] = dataclasses.field(default_factory=dict)  # its calls in JAX


@dataclasses.dataclass
class _Family:
    """The specializations for one set of shapes, which differ in their conditions."""

    members: list[Specialization] = dataclasses.field(default_factory=list)
    traces: int = 0
    failures: int = 0  # in a row
    gave_up: bool = False


class Variant:
    """A call's leaves are its arrays, numbers and constants, in the order that `nests.flatten` finds them."""

    def __init__(
        self, definition: Definition, skeleton: Skeleton, keywords: Sequence[str], pattern: Sequence[Any], table: Table
    ) -> None:
        self.definition, self.name, self.pattern, self.table = definition, definition.name, pattern, table
        # Binding positions finds where each leaf goes, once for all calls.
        given = nests.unflatten(skeleton, map(_Position, itertools.count()))
        count = len(given) - len(keywords)
        inputs, options = definition.bind(given[:count], dict(zip(keywords, given[count:], strict=True)))
        self._sources: list[Any] = []
        self._skeleton = nests.flatten((inputs, options), self._sources)
        self._is_in_order = not options and self._sources == list(range(len(inputs))) == list(range(len(pattern)))
        self._is_in_order &= all(type(each) is _Position for each in inputs)
        self.input_skeletons = self._skeleton[2][0][2]
        names = [*definition.names, *(f"argument {at + 1}" for at in range(len(definition.names), len(inputs)))]
        self.owners: dict[int, int] = {}  # the input that each leaf is part of
        self.labels: dict[int, str] = {}
        sources = iter(self._sources)
        for owner, (name, part) in enumerate(zip(names, self.input_skeletons, strict=False)):
            for label, source in zip(list(nests.paths(part, name)), sources, strict=False):
                if type(source) is _Position:
                    self.owners[source], self.labels[source] = owner, label
        self.arrays = tuple(at for at, kind in enumerate(pattern) if kind is ARRAY)
        self.numbers = tuple(at for at, kind in enumerate(pattern) if kind is int or kind is float)
        if any(at not in self.owners for at in self.arrays):
            raise ArgumentError(f"{self.name} got an array for a keyword-only parameter. Put it among the inputs.")
        self.mutated = tuple(i for i, at in enumerate(self.arrays) if names[self.owners[at]] in definition.mutates)
        self.results: Results | None = None
        self.single_output = -1  # the position of the output that is returned alone
        self.frameworks: dict[str, Any] = {}  # what each has made of this variant
        self._families: dict[object, _Family] = {}
        self._has_warned = False

    def arguments(self, leaves: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The inputs and the options."""
        if self._is_in_order:
            return leaves, {}
        values = (leaves[each] if type(each) is _Position else each for each in self._sources)
        inputs, options = nests.unflatten(self._skeleton, values)
        return inputs, options

    def with_arrays(self, leaves: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        changed = list(leaves)
        for at, array in zip(self.arrays, arrays, strict=False):
            changed[at] = array
        return changed

    def output_forms(self, leaves: Sequence[Any], forms: Sequence[Form]) -> list[Form]:
        outputs, results = self.definition.outputs(*self.arguments(self.with_arrays(leaves, forms)))
        if self.results is None:
            visible = [at for at in range(len(outputs)) if at not in results.saved]
            self.results, self.single_output = results, visible[0] if results.skeleton is None else -1
        if results != self.results:
            raise ArgumentError(
                f"{self.name} has {counted(len(outputs), 'output')} for these shapes, but had "
                f"{len(self.results.labels)} for others. Make an operator for each case."
            )
        return outputs

    def assemble(self, outputs: Sequence[Any]) -> Any:
        """What the caller gets."""
        assert self.results is not None
        if self.single_output >= 0:
            return outputs[self.single_output]
        visible = [each for at, each in enumerate(outputs) if at not in self.results.saved]
        return nests.unflatten(self.results.skeleton, iter(visible)) if visible else None

    def gradients(self, grads: Sequence[Any], outputs: Sequence[Any], leaves: Sequence[Any]) -> list[Any]:
        """One for each leaf, or None. `grads` has None for a saved output that nothing has used."""
        assert self.results is not None
        if not self.definition.has_gradient:
            raise ArgumentError(
                f"{self.name} has no gradient. Give ricci.op a backward=, or stop the gradient before it."
            )
        for at in self.results.saved:
            if grads[at] is not None:
                raise ArgumentError(
                    f"{self.name} has no second derivative, since its backward uses the saved output "
                    f"`{self.results.labels[at]}`. Compute that from the inputs instead."
                )
        inputs, options = self.arguments(leaves)
        saved = [outputs[at] for at in self.results.saved]
        given = self.definition.backward(self.assemble(grads), self.assemble(outputs), saved, inputs, options)
        if self._is_in_order and len(leaves) == 1 and not isinstance(given, tuple | list):
            return [given]
        return self._by_leaf(given)

    def _by_leaf(self, given: Any) -> list[Any]:
        """Inputs that hold no array may be left out."""
        with_arrays = sorted({self.owners[at] for at in self.arrays})
        is_sequence = isinstance(given, tuple | list)
        if self._is_in_order and is_sequence and len(given) == len(self.pattern):
            return list(given)
        for parts in (given if is_sequence else ()), [given]:
            for owners in range(len(self.input_skeletons)), with_arrays:
                with contextlib.suppress(LookupError, ValueError):
                    by_input = dict(zip(owners, parts, strict=True))
                    flat = nests.matching(
                        self._skeleton[2][0], list(map(by_input.get, range(len(self.input_skeletons))))
                    )
                    found = {at: each for at, each in zip(self._sources, flat, strict=False) if type(at) is _Position}
                    if not any(isinstance(found[at], tuple | list) for at in self.arrays):
                        return list(map(found.get, range(len(self.pattern))))
        raise ArgumentError(
            f"{self.name}: `backward` gave {counted(len(given) if is_sequence else 1, 'gradient')} for "
            f"{counted(len(self.input_skeletons), 'input')}. Give one for each, in its form, or None for it."
        )

    def run(self, leaves: tuple[Any, ...], library: Library) -> list[Any]:
        """An eager call, with no regard to gradients. It gives all the outputs."""
        outputs = self.table.run(leaves)
        if outputs is not NotImplemented:
            return outputs
        arrays = [leaves[at] for at in self.arrays]
        device, forms = self.device_of(arrays, library), tuple(map(form_of, arrays))
        if find_recorder() is not None:  # that recorder must see the launches
            return self._call(self._direct(device, forms, leaves), library, device, forms).run(leaves, False)
        found = self.specialize(device, forms, leaves)
        members = self._family(device, forms).members
        if any(each is found for each in members) and all(map(library.may_bypass, arrays)):
            self.table.store(leaves, [self._call(each, library, device, forms) for each in members])
        return self._call(found, library, device, forms).run(leaves, False)

    def device_of(self, arrays: Sequence[Any], library: Library) -> Device:
        first, *others = map(library.device_of, arrays)
        for at, other in zip(self.arrays[1:], others, strict=True):
            if other is not first:
                raise ArgumentError(
                    f"{self.name}: `{self.labels[at]}` is on {other}, but `{self.labels[self.arrays[0]]}` is on "
                    f"{first}. Move them to one device."
                )
        return first

    def _call(self, found: Specialization, library: Library, device: Device, forms: Sequence[Form]) -> Call:
        return Call(self, found, library, [library.maker(each, device, forms) for each in buffer_forms(found)])

    def _family(self, device: Device, forms: Sequence[Form]) -> _Family:
        key = device, tuple(forms)
        if key not in self._families and len(self._families) >= _MAX_FAMILIES:
            self._families.pop(next(iter(self._families)), None)
        return self._families.setdefault(key, _Family())

    def specialize(self, device: Device, forms: Sequence[Form], leaves: Sequence[Any]) -> Specialization:
        """For a call that is about to run, since what it gives may be right only once."""
        family = self._family(device, forms)
        if found := self._known(family, leaves):
            return found
        if family.gave_up:
            return self._direct(device, forms, leaves)
        found = self._traced(device, forms, leaves)
        assert found.trace is not None
        reason = found.trace.refusal or ("keeps an array that it makes" if found.trace.kept else None)
        family.traces, family.failures = family.traces + 1, family.failures + 1 if reason else 0
        # The first failure may be that of a cache which is still empty, or of a launch that is still to be tuned.
        if family.failures > 1 or family.traces > _MAX_TRACES:
            family.gave_up = True
            self.warn_of_python(reason or "depends on a number or a variable that keeps changing")
        elif not reason:
            family.members.append(found)
        if found.trace.refusal:
            found.trace.set_up_kept_arrays()
        return found

    def _known(self, family: _Family, leaves: Sequence[Any]) -> Specialization | None:
        family.members = [each for each in family.members if each.validity.is_fresh()]
        return next((each for each in family.members if each.validity.suits(leaves)), None)

    def rehearse(self, device: Device, forms: Sequence[Form], leaves: Sequence[Any]) -> Specialization:
        """For a call that has no data yet. Its trace has a refusal if the launch must be called each time."""
        family = self._family(device, forms)
        has_values = not any(type(each) is Unknown for each in leaves)
        if has_values and (found := self._known(family, leaves)):
            return found
        for _ in range(2):
            found = self._traced(device, forms, leaves, invents_data=True)
            assert found.trace is not None
            if not found.trace.kept:
                break
            found.trace.set_up_kept_arrays()
        else:
            found.trace.refusal = found.trace.refusal or "keeps an array that it makes"
        if has_values and not found.trace.refusal:
            family.members = [*family.members[-_MAX_TRACES:], found]
        return found

    def warn_of_python(self, reason: str) -> None:
        if self.definition.warns and not self._has_warned:
            self._has_warned = True
            message = f"{self.name}: its launch {reason}, so it is run again in Python at each call, which is slower."
            warnings.warn(message, RuntimeWarning, stacklevel=callers_level())

    def _direct(self, device: Device, forms: Sequence[Form], leaves: Sequence[Any]) -> Specialization:
        outputs = self.output_forms(leaves, forms)
        direct = functools.partial(self._launch_directly, device, [*forms, *outputs])
        return Specialization(outputs, Validity((), (), None), direct)

    def _launch_directly(
        self, device: Device, forms: Sequence[Form], buffers: list[Any], leaves: Sequence[Any]
    ) -> None:
        with device:
            self._launch([_as_array(*each, device) for each in zip(buffers, forms, strict=True)], leaves)

    def _launch(self, buffers: Sequence[Array], leaves: Sequence[Any]) -> None:
        assert self.results is not None
        outputs = buffers[len(self.arrays) :]
        for array in (outputs[at] for at in self.results.zeroed):
            transfer.fill(array._found(self.name), bytes(4 if array.nbytes % 4 == 0 else 1))
        inputs, options = self.arguments(self.with_arrays(leaves, buffers))
        self.definition.launch(inputs, outputs, options)

    def _traced(
        self, device: Device, forms: Sequence[Form], leaves: Sequence[Any], invents_data: bool = False
    ) -> Specialization:
        conditions: list[scalars.Condition] = []
        symbols = list(leaves)
        for at in self.numbers:
            is_known = type(leaves[at]) is not Unknown
            value = leaves[at] if is_known else leaves[at].kind()
            symbols[at] = scalars.scalar(value, operator.itemgetter(at), conditions if is_known else None)
        try:
            return self._traced_with(device, forms, symbols, conditions, invents_data)
        except Exception:
            if not self.numbers:
                raise
            if any(type(each) is Unknown for each in leaves):
                raise scalars.NeedsValue from None
        # Some code takes only true numbers. An error that has another cause comes again, without ours in its way.
        for at in self.numbers:
            symbols[at].pinned()
        return self._traced_with(device, forms, leaves, conditions, invents_data)

    def _traced_with(
        self,
        device: Device,
        forms: Sequence[Form],
        leaves: Sequence[Any],
        conditions: list[scalars.Condition],
        invents_data: bool,
    ) -> Specialization:
        roots = [*self.definition.roots, *(each.value for each in self.pattern if type(each) is Constant)]
        before = guards.guards_of(roots)
        outputs = self.output_forms(leaves, forms)
        assert self.results is not None
        tracer = Tracer(device, invents_data)
        labels = [f"{self.name}, `{each}`" for each in (*(self.labels[at] for at in self.arrays), *self.results.labels)]
        buffers = [
            tracer.placeholder(f.shape, f.dtype, label) for f, label in zip([*forms, *outputs], labels, strict=True)
        ]
        trace = tracer.trace(lambda: self._launch(buffers, leaves))
        plan = None if trace.refusal else self._plan(trace)
        validity = Validity(conditions, guards.unchanged(before, guards.guards_of(roots)), plan)
        direct = functools.partial(self._launch_directly, device, [*forms, *outputs])
        return Specialization(outputs, validity, direct, trace, plan, tuple(trace.checks))

    def _plan(self, trace: Trace) -> Plan:
        assert self.results is not None
        for index, at in enumerate(self.arrays):
            buffer = trace.buffers[index]
            for use in (use for step in trace.steps for use in step.uses) if index not in self.mutated else ():
                if use.is_written and buffer.start <= use.start < buffer.end:
                    raise ArgumentError(
                        f"{self.name}: its launch may write to the input `{self.labels[at]}`, as {use.label}. Name it "
                        "in mutates=, or declare that parameter const if the kernel only reads it."
                    )
        reached = set().union(*trace.reached())
        for buffer, label in zip(trace.buffers[len(self.arrays) :], self.results.labels, strict=True):
            if buffer.end > buffer.start and buffer[:2] not in reached:
                raise ArgumentError(
                    f"{self.name}: its launch never writes the output `{label}`. Pass it to a kernel, or name it in "
                    "zeroed=."
                )
        return trace.plan(range(len(self.arrays), len(trace.buffers)))


class _Position(int):
    """Of a leaf. A parameter's default has none."""


def buffer_forms(found: Specialization) -> list[Form]:
    """The outputs, and then the scratch if there is any."""
    if found.plan is None or not found.plan.scratch_bytes:
        return found.outputs
    return [*found.outputs, Form((found.plan.scratch_bytes,), np.dtype("uint8"))]


def _as_array(buffer: Any, form: Form, device: Device) -> Array:
    if isinstance(buffer, Array):
        return buffer
    found = transfer.find_array(buffer, "an operator's argument")
    assert found is not None
    array: Array = _reading.array_at(Array, device, found.address, form.shape, form.dtype, buffer)
    return array
