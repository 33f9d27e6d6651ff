"""`Trace`: the work that one run of a function asked for, and the plans that can be made of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ricci._core.device.device import Device
from ricci.runtime import memory
from ricci.tracing import _reading
from ricci.tracing._plan import Plan
from ricci.tracing.steps import Kind, Region, Regions, Step, Use

_SCRATCH_SPACING = 256  # aligns each array, and leaves a gap in which the reference device sees an overrun


@dataclasses.dataclass
class Trace:
    device: Device
    steps: list[Step]
    buffers: list[Use]  # the placeholders, which each repetition replaces
    scratch: list[Use]  # what the function allocated and dropped
    kept: list[Use]  # what it allocated and still has; these are in `outside` too
    outside: list[tuple[Any, Use]]  # any other array that it used
    checks: list[Callable[[], None]]  # raise the errors that its kernels report
    refusal: str | None  # why the steps stop before the function's end
    resources: Sequence[object] = ()  # what its kernels need alive

    def plan(self, outputs: Collection[int] = (), changed: Collection[int] = ()) -> Plan:
        """`outputs` are the buffers that hold nothing before the steps, and `changed` others that these may write."""
        regions = [Region(each.start, each.end, at) for at, each in enumerate(self.buffers)]
        steps, scratch, nbytes = list(self.steps), {each[:2] for each in self.scratch}, 0
        for step, output in self._results(outputs):
            source = step.uses[1]
            if home := next((each for each in scratch if self._is_all_of(source, each)), None):
                scratch.remove(home)
                regions.append(Region(source.start, source.end, output))
                steps.remove(step)
        for start, end in sorted(scratch):
            regions.append(Region(start, end, len(self.buffers), nbytes))
            nbytes += (end - start + 2 * _SCRATCH_SPACING - 1) // _SCRATCH_SPACING * _SCRATCH_SPACING
        labels = [each.label for each in self.buffers] + (["scratch"] if nbytes else [])
        written = {*outputs, *changed, len(self.buffers)}  # of a raw address, no step can tell
        return Plan(self.device, steps, Regions(regions), labels, self.outside, nbytes, written)

    def _results(self, outputs: Collection[int]) -> list[tuple[Step, int]]:
        """The copies that only move a finished array to an output, which it could have been made in."""
        reached, found = self.reached(), []
        whole = {self.buffers[at][:2]: at for at in outputs}
        for position, step in enumerate(self.steps):
            if step.kind is Kind.COPY and (target := step.uses[0][:2]) in whole:
                is_only_use = sum(target in each for each in reached) == 1
                if is_only_use and not any(reached[position] & each for each in reached[position + 1 :]):
                    found.append((step, whole[target]))
        return found

    def _is_all_of(self, array: Use, allocation: tuple[int, int]) -> bool:
        """Whether the steps use no more of the allocation, which a pool may have made larger than was asked for."""
        if array[:2] == allocation or array.start != allocation[0]:
            return array[:2] == allocation
        regions = Regions([Region(*allocation, 0)])
        ends = [use.end for step in self.steps for region, use in regions.spans(step) if region]
        offsets = [patch.offset for step in self.steps for patch in regions.patches(step)]
        return max(ends) <= array.end and array.start + max(offsets) <= array.end

    def reached(self) -> list[set[tuple[int, int]]]:
        """For each step, the start and the end of each buffer and allocation that it has an address in."""
        regions = Regions([Region(each.start, each.end, 0) for each in (*self.buffers, *self.scratch, *self.kept)])
        return [{region[:2] for region, _ in regions.spans(step) if region} for step in self.steps]

    def on(self, device: Device) -> Trace:
        """The same steps with another GPU's copy of the code."""
        steps = [_moved(step, device) if step.function else step for step in self.steps]
        return dataclasses.replace(self, device=device, steps=steps)

    def set_up_kept_arrays(self) -> None:
        """For a trace that will not be run: runs the steps that fill what the function has kept for later calls."""
        if not self.kept:
            return
        own = Regions([Region(each.start, each.end, 0) for each in (*self.scratch, *self.kept)])
        unready = {each[:2] for each in self.buffers}
        steps = []
        for step, reached in zip(self.steps, self.reached(), strict=True):
            written = {use[:2] for use in step.uses if use.is_written}
            changes_more = any(not own.find(start) for start, _ in written) or writes_variables(step)
            if changes_more or step.numbers or unready & (reached | {use[:2] for use in step.uses}):
                unready |= written | reached - {use[:2] for use in step.uses if not use.is_written}
            else:
                steps.append(step)
        outside = [(array, use) for array, use in self.outside if use[:2] not in unready]
        run(Trace(self.device, steps, [], self.scratch, [], outside, [], None).plan(), [])


def writes_variables(step: Step) -> bool:
    return step.function is not None and _reading.code_of(step.function)[4]


def run(plan: Plan, buffers: Sequence[Any], given: Sequence[Any] = ()) -> None:
    """Runs a plan with scratch memory of Ricci's."""
    with plan.device:
        plan.run([*buffers, *([memory.empty(plan.scratch_bytes, "uint8")] if plan.scratch_bytes else [])], given)


def _moved(step: Step, device: Device) -> Step:
    library, _, entry, *effects = _reading.code_of(step.function)
    function = library.function(device, entry, *effects)
    function.grid_counts_clusters = step.function.grid_counts_clusters
    _reading.check_shape(function, step.shape, step.name)
    return step._replace(function=function)
