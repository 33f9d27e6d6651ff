"""`Variant`: an operator for one arrangement of arguments, with its plans for each set of shapes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ricci._base.wording import callers_level
from ricci._core.device.device import Device
from ricci._core.device.recorder import find_recorder
from ricci._core.launch.rehearsal import has_sanitizers
from ricci._core.memory import transfer
from ricci.errors import ArgumentError
from ricci.operators._calls import Call, Table, Validity, guards_hold
from ricci.operators.arrangement import Arrangement, Constant
from ricci.operators.definition import Definition
from ricci.operators.forms import Form, form_of
from ricci.operators.libraries import Library
from ricci.runtime.memory import Array
from ricci.tracing import _reading, scalars
from ricci.tracing._plan import Plan
from ricci.tracing.guards import Guard, Outside, Test
from ricci.tracing.nests import Skeleton
from ricci.tracing.trace import Trace
from ricci.tracing.tracer import Tracer

_MAX_FAMILIES = 1024
_MAX_TRACES = 16  # for one set of shapes, unless they were worth it
_WORTHWHILE_CALLS = 100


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
    checks: tuple[Any, ...] = ()
    why_once: str | None = None  # why the plan is right for no later call
    sites: dict[object, Any] = dataclasses.field(default_factory=dict)  # its calls in JAX


@dataclasses.dataclass
class _Family:
    """The specializations for one set of shapes, which differ in their conditions."""

    members: list[Specialization] = dataclasses.field(default_factory=list)
    traces: int = 0
    failures: int = 0  # in a row
    gave_up: bool = False


class Variant(Arrangement):
    def __init__(
        self, definition: Definition, skeleton: Skeleton, keywords: Sequence[str], pattern: Sequence[Any], table: Table
    ) -> None:
        super().__init__(definition, skeleton, keywords, pattern)
        self.table = table
        self.frameworks: dict[str, Any] = {}  # what each has made of this variant
        self._families: dict[object, _Family] = {}
        self._caches: set[int] = set()  # the ids of the dicts that the launch has added to
        self._has_warned = self._needs_true_numbers = False

    def run(self, leaves: tuple[Any, ...], library: Library) -> list[Any]:
        """An eager call, with no regard to gradients. It gives all the outputs."""
        outputs: list[Any] = self.table.run(leaves)
        if outputs is not NotImplemented:
            return outputs
        arrays = [leaves[at] for at in self.arrays]
        device, forms = self.device_of(arrays, library), tuple(map(form_of, arrays))
        if find_recorder() is not None:  # that recorder must see the launches
            return self._call(self._direct(device, forms, leaves), library, device).run(leaves, False)
        found = self.specialize(device, forms, leaves)
        members = self._family(device, forms).members
        if any(each is found for each in members) and all(map(library.may_bypass, arrays)):
            self.table.store(leaves, [self._call(each, library, device) for each in members])
        return self._call(found, library, device).run(leaves, False)

    def device_of(self, arrays: Sequence[Any], library: Library) -> Device:
        first, *others = map(library.device_of, arrays)
        for at, other in zip(self.arrays[1:], others, strict=True):
            if other is not first:
                raise ArgumentError(
                    f"{self.name}: `{self.labels[at]}` is on {other}, but `{self.labels[self.arrays[0]]}` is on "
                    f"{first}. Move them to one device."
                )
        return first

    def _call(self, found: Specialization, library: Library, device: Device) -> Call:
        return Call(self, found, library, [library.maker(each, device) for each in buffer_forms(found)])

    def _family(self, device: Device, forms: Sequence[Form]) -> _Family:
        key = device, tuple(forms)
        if key not in self._families and len(self._families) >= _MAX_FAMILIES:
            self._families.pop(next(iter(self._families)), None)
        return self._families.setdefault(key, _Family())

    def specialize(self, device: Device, forms: Sequence[Form], leaves: Sequence[Any]) -> Specialization:
        """For a call that is about to run, since what it gives may be right only once."""
        if is_rehearsed(device):
            return self._direct(device, forms, leaves)
        family = self._family(device, forms)
        if found := self._known(family, leaves):
            return found
        if family.gave_up:
            return self._direct(device, forms, leaves)
        found = self._traced(device, forms, leaves)
        assert found.trace is not None
        reason = found.why_once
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
        fresh: list[Specialization] = []
        stale: list[Specialization] = []
        for each in family.members:
            (fresh if each.validity.is_fresh() else stale).append(each)
        family.members = fresh
        if any(each.validity.calls >= _WORTHWHILE_CALLS for each in stale):
            family.traces = len(fresh)
        return next((each for each in family.members if each.validity.suits(leaves)), None)

    def rehearse(self, device: Device, forms: Sequence[Form], leaves: Sequence[Any]) -> Specialization:
        """For a call that has no data yet. If it gives a `why_once`, the launch must be called each time."""
        family = self._family(device, forms)
        has_values = not any(type(each) is Unknown for each in leaves)
        if has_values and (known := self._known(family, leaves)):
            return known
        for _ in range(2):
            found = self._traced(device, forms, leaves, invents_data=True)
            assert found.trace is not None
            found.trace.set_up_kept_arrays()
            if not found.why_once:
                break
        if has_values and not found.why_once:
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
        conditions = scalars.Conditions()
        symbols = list(leaves)
        for at in self.numbers:
            is_known = type(leaves[at]) is not Unknown
            value = leaves[at] if is_known else leaves[at].kind()
            symbols[at] = scalars.scalar(value, operator.itemgetter(at), conditions if is_known else None)
        with contextlib.closing(conditions):
            try:
                if not (self._needs_true_numbers or (self.numbers and self._outside().tests_types)):
                    return self._traced_with(device, forms, symbols, conditions, invents_data)
            except Exception:
                if not self.numbers:
                    raise
            # Some code takes only true numbers. An error that has another cause comes again, without ours in its way.
            for at in self.numbers:
                symbols[at].pinned()
            found = self._traced_with(device, forms, leaves, conditions, invents_data)
            self._needs_true_numbers = True
            return found

    def _outside(self) -> Outside:
        return Outside([*self.definition.roots, *(each.value for each in self.pattern if type(each) is Constant)])

    def _traced_with(
        self,
        device: Device,
        forms: Sequence[Form],
        leaves: Sequence[Any],
        conditions: scalars.Conditions,
        invents_data: bool,
    ) -> Specialization:
        before = self._outside()
        outputs = self.output_forms(leaves, forms)
        assert self.results is not None
        tracer = Tracer(device, invents_data)
        labels = [f"{self.name}, `{each}`" for each in (*(self.labels[at] for at in self.arrays), *self.results.labels)]
        buffers = [
            tracer.placeholder(f.shape, f.dtype, label) for f, label in zip([*forms, *outputs], labels, strict=True)
        ]
        trace = tracer.trace(lambda: self._launch(buffers, leaves))
        plan = None if trace.refusal else self._plan(trace)
        changed, after = [each for each in before.guards if not guards_hold((each,))], self._outside()
        self._caches.update(id(each.holder) for each in changed if guards_hold((_as_start(each),)))
        # An entry for other shapes must not outdate this plan.
        guards = [_as_start(each) if id(each.holder) in self._caches else each for each in after.guards]
        why_once = trace.refusal or after.unwatched or ("keeps an array that it makes" if trace.kept else None)
        why_once = why_once or ("changes a variable that it reads" if changed else None)
        direct = functools.partial(self._launch_directly, device, [*forms, *outputs])
        return Specialization(
            outputs, Validity(conditions, guards, plan), direct, trace, plan, tuple(trace.checks), why_once
        )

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
        for array, use in trace.outside:
            if getattr(array, "requires_grad", False):
                message = (
                    f"{self.name}: {use.label} requires a gradient, but gets none. Pass it as an input, or detach it."
                )
                warnings.warn(message, RuntimeWarning, stacklevel=callers_level())
        reached = set().union(*trace.reached())
        for buffer, label in zip(trace.buffers[len(self.arrays) :], self.results.labels, strict=True):
            if buffer.end > buffer.start and buffer[:2] not in reached:
                raise ArgumentError(
                    f"{self.name}: its launch never writes the output `{label}`. Pass it to a kernel, or name it in "
                    "zeroed=."
                )
        return trace.plan(range(len(self.arrays), len(trace.buffers)), self.mutated)


def _as_start(guard: Guard) -> Guard:
    """Lets a dict grow."""
    return guard._replace(test=Test.START) if guard.test is Test.CONTENTS and isinstance(guard.holder, dict) else guard


def is_rehearsed(device: Device) -> bool:
    """Whether `ricci.sanitize` wants to check each of this GPU's launches on copies first."""
    return has_sanitizers() and not device._driver.wants_extents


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
