"""`Tracer`: the recorder that a function runs under, so that its work is noted and not done."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from ricci._core.device.device import Device
from ricci._core.device.recorder import TracerBase, pop_recorder, push_recorder
from ricci._core.launch import unrepeatable
from ricci._core.memory import transfer
from ricci._core.memory.allocation import Allocation
from ricci.errors import ArgumentError
from ricci.runtime.memory import Array
from ricci.tracing import _reading, steps
from ricci.tracing.placeholders import Placeholder
from ricci.tracing.scalars import Scalar
from ricci.tracing.steps import Number, Step, Use
from ricci.tracing.trace import Trace

# Placeholders lie from here on, where no memory is, and where no number that a kernel gets is likely to be.
_FIRST_ADDRESS = 0x2BAD_9E37_0000
_SPACING = 4096


class Stop(BaseException):
    """Ends a function that has done something which no trace can repeat."""


class Tracer(TracerBase):
    """It serves for one run. `_core/device/recorder.pyx` says when the core calls it."""

    def __init__(self, device: Device, invents_data: bool = False) -> None:
        """With `invents_data`, no call with real arrays will follow, so a function that needs some makes them up."""
        self.device, self.invents_data = device, invents_data
        self.resources: list[object] = []
        self.placeholders: list[Placeholder] = []
        self.has_raw_addresses = False
        self.steps: list[Step] = []
        self.refusal: str | None = None
        self._buffers: list[Use] = []
        self._next_address = _FIRST_ADDRESS
        self._allocations: list[tuple[Allocation, Use]] = []
        self.outside: dict[tuple[int, int], tuple[Any, Use]] = {}

    def placeholder(self, shape: tuple[int, ...], dtype: Any, label: str) -> Placeholder:
        start = self._next_address
        array: Placeholder = _reading.array_at(Placeholder, self.device, start, shape, dtype)
        array._tracer = self
        self.placeholders.append(array)
        self._buffers.append(Use(start, start + array.nbytes, False, label))
        self._next_address += (array.nbytes // _SPACING + 2) * _SPACING
        return array

    def trace(self, function: Callable[[], object]) -> Trace:
        watch: Any = contextlib.nullcontext()
        if "torch.utils._python_dispatch" in sys.modules:
            from ricci.tracing.torch_watch import Watch

            watch = Watch(self.torch_operator)
        push_recorder(self)
        try:
            with self.device, watch, contextlib.suppress(Stop):
                function()
        finally:
            pop_recorder(self)
            for array in self.placeholders:
                array.close()
            self.placeholders.clear()
        return self._finish()

    def _finish(self) -> Trace:
        checks = {check for allocation, _ in self._allocations if (check := _reading.check_of(allocation))}
        made = [(weakref.ref(allocation), use) for allocation, use in self._allocations]
        self._allocations.clear()
        if any(reference() for reference, _ in made):
            gc.collect(1)
        kept = [(_reading.whole(allocation), use) for reference, use in made if (allocation := reference())]
        scratch = [use for reference, use in made if not reference()]
        traced = [step._replace(has_raw_addresses=self.has_raw_addresses or bool(made)) for step in self.steps]
        outside = [*self.arrays_from_outside(), *kept]
        uses = [use for _, use in kept]
        return Trace(
            self.device, traced, self._buffers, scratch, uses, outside, list(checks), self.refusal, self.resources
        )

    def arrays_from_outside(self) -> list[tuple[Any, Use]]:
        """Another library may work on its own arrays unseen, so only those that outlive the run unchanged will do."""
        held = [(_reference(array), use) for array, use in self.outside.values()]
        self.outside.clear()
        found = [(array, use) for reference, use in held if (array := reference()) is not None]
        if len(found) < len(held):
            self.refusal = self.refusal or "makes an array of another library, where ricci.empty would do"
        for array, use in found:
            if use.is_written and type(array).__module__.partition(".")[0] in ("cupy", "numpy"):
                self.refusal = self.refusal or "writes to an array of another library that is not among its arguments"
        return found

    def stop(self, reason: str) -> NoReturn:
        """`reason` completes "The function ..."."""
        self.refusal = self.refusal or reason
        raise Stop

    def torch_operator(self, operator: Any, written: list[Any], perform: Callable[[], Any]) -> Any:
        self.stop(f"calls PyTorch's {operator.overloadpacket.__name__}")

    def refuse(self, reason: str = "moves data, or a list of addresses, between the host and the device") -> None:
        self.stop(reason)

    def allocated(self, allocation: Allocation) -> None:
        array = _reading.whole(allocation)
        if array.device is self.device:
            self._allocations.append((allocation, Use(array.ptr, array.ptr + array.nbytes, True, "scratch")))

    def has_allocated(self, address: int) -> bool:
        return any(each.start <= address < each.end for _, each in self._allocations)

    def unwrap(self, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[tuple[int, Scalar]]]:
        scalars = [(at, each) for at, each in enumerate(args) if isinstance(each, Scalar) and not each.is_constant]
        return tuple(each.value if isinstance(each, Scalar) else each for each in args), scalars

    def add(self, recording: Any, stream: object, scalars: Sequence[tuple[int, Scalar]] = ()) -> None:
        """Streams only allow an overlap, so steps in the order of their calls give the same result."""
        device, launches, _ = _reading.read_launches(recording)
        if device is not self.device:
            self.stop(f"launches on {device}")
        for step, layout, arrays in launches:
            try:
                unrepeatable.refuse([layout])
            except ArgumentError:
                self.stop(f"launches {step.name}, whose arguments are right only once")
            uses = [self._use(array, is_written, label) for array, is_written, label in arrays]
            numbers = [Number(layout, position, each.formula) for position, each in scalars]
            self.steps.append(step._replace(uses=uses, numbers=numbers))

    def copy(self, target: transfer.Found, source: transfer.Found) -> None:
        is_apart = abs(target.address - source.address) >= target.span[1]
        if not (source.device is target.device is self.device and source.contiguous and is_apart):
            self.stop(
                "copies from the host, from another device, or from a view that is strided or overlaps its target"
            )
        if target.span[1]:
            uses = self._use(target.array, True, "the target of a copy"), self._use(source.array, False, "its source")
            self.steps.append(steps.copy(*uses))

    def fill(self, target: transfer.Found, element: bytes) -> None:
        if target.span[1]:
            period = next((n for n in (4, 2, 1) if _repeats(element, n, target)), 0)
            pattern = (4 * element)[:period] if period else element
            self.steps.append(steps.fill(self._use(target.array, True, "the target of a fill"), pattern))

    def keep(self, resource: object) -> None:
        self.resources.append(resource)

    def mark(self, event: object, stream: object) -> None:
        pass

    def wait(self, stream: object, event_or_stream: object) -> None:
        pass

    def _use(self, array: Any, is_written: bool, label: str) -> Use:
        found = transfer.find_array(array, label)
        assert found is not None
        use = Use(found.address + found.span[0], found.address + found.span[1], is_written, label)
        is_placeholder = _FIRST_ADDRESS <= use.start < self._next_address
        if not is_placeholder and not self.has_allocated(use.start):
            own = _reading.private_view(array) if isinstance(array, Array) else array
            if use[:2] not in self.outside or is_written:
                self.outside[use[:2]] = own, use
        return use


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Work in the block runs now."""
    push_recorder(False)
    try:
        yield
    finally:
        pop_recorder(False)


def _repeats(element: bytes, period: int, target: transfer.Found) -> bool:
    """Whether the driver can fill the array with the element's first bytes."""
    is_periodic = 4 * element == (4 * element)[:period] * (4 * len(element) // period)
    return is_periodic and target.address % period == 0 and target.span[1] % period == 0


def _reference(array: Any) -> Callable[[], Any]:
    if not isinstance(array, Array):
        with contextlib.suppress(TypeError):
            return weakref.ref(array)
    return lambda: array
