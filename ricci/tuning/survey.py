"""Traces a candidate on the caller's own arguments, to learn what it launches and which memory it changes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ricci._core.device.device import Device
from ricci._core.memory import transfer
from ricci.ptx import binary, source, text, variables
from ricci.runtime.memory import Array
from ricci.tracing import _reading
from ricci.tracing.steps import Use
from ricci.tracing.trace import Trace
from ricci.tracing.tracer import Tracer, unrecorded
from ricci.tuning.snapshot import Snapshot, bytes_of

Contents = dict[tuple[int, int], Any] | None  # None if the kernels follow addresses that are stored in memory


class Survey(Tracer):
    """Adds to the snapshot whatever may change and outlives the call. PyTorch's work before the first launch runs."""

    def __init__(self, device: Device, snapshot: Snapshot, wants_contents: bool) -> None:
        super().__init__(device)
        self.contents: dict[tuple[int, int], Any] = {}  # of the arrays that the snapshot does not have
        self._snapshot, self._wants_contents = snapshot, wants_contents
        self.has_other_work = False  # which is not among the steps
        self.has_written = False  # whether PyTorch has changed an array of the snapshot
        self._made: set[int] = set()  # the storages of PyTorch's results
        self._kept: list[Use] = []

    def run(self, function: Callable[[], object]) -> Trace:
        trace = self.trace(function)
        trace.kept += self._kept
        trace.set_up_kept_arrays()
        kept = {use[:2] for use in trace.kept}
        for array, use in trace.outside:
            if use.is_written:
                self._snapshot.add(array, use.label, is_result=use.label != "scratch")
            if use[:2] in kept:
                self._note_contents(array, use)
        for _, _, array in module_variables(trace):
            self._snapshot.add(array, "a module's variable", is_result=False)
        return trace

    def torch_operator(self, operator: Any, written: list[Any], perform: Callable[[], Any]) -> Any:
        if not (operator.is_view or "empty" in operator.__name__):
            self.has_other_work = True
            if self.steps:
                self.stop("calls PyTorch after a launch")
        with unrecorded():
            for tensor in written:
                if tensor.untyped_storage().data_ptr() not in self._made:
                    self.has_written = True
                    self._snapshot.add(tensor, f"the tensor of {operator.overloadpacket.__name__}", is_result=True)
        result = perform()
        if not (written or operator.is_view) and hasattr(result, "untyped_storage"):
            self._made.add(result.untyped_storage().data_ptr())
        return result

    def arrays_from_outside(self) -> list[tuple[Any, Use]]:
        """Those that outlive the call."""
        held = []
        for array, use in self.outside.values():
            self._note_contents(array, use)
            held.append((_weak_view(array), use))
        array = None
        self.outside.clear()
        found = [(array, use) for view, use in held if (array := view()) is not None]
        self._kept = [
            use
            for array, use in found
            if hasattr(array, "untyped_storage") and array.untyped_storage().data_ptr() in self._made
        ]
        return found

    def _note_contents(self, array: Any, use: Use) -> None:
        if self._wants_contents and use[:2] not in self._snapshot.saved and (found := transfer.find_array(array, "")):
            self.contents[use[:2]] = bytes_of(found).numpy()


class Escort(Survey):
    """Really runs a function that no trace can hold. It saves what each piece of work will change, just before it."""

    def __init__(self, device: Device, snapshot: Snapshot, screen: Callable[[Trace, Contents], object]) -> None:
        """`screen` gets each launch or batch first, with its arrays' contents."""
        super().__init__(device, snapshot, wants_contents=False)
        self._screen = screen

    def call(self, function: Callable[[], Any]) -> Any:
        results: list[Any] = []
        self.trace(lambda: results.append(function()))
        return results[0]

    def refuse(self, reason: str = "") -> None:
        """All earlier work has been queued, so the host may go on."""

    def add(self, recording: Any, stream: object, scalars: object = ()) -> None:
        device, launches, has_tables = _reading.read_launches(recording)
        trace = Trace(device, [step for step, _, _ in launches], [], [], [], [], [], "is one part of a function")
        with unrecorded():
            contents = {}
            for array, is_written, label in (each for _, _, arrays in launches for each in arrays):
                if found := transfer.find_array(array, label):
                    memory = bytes_of(found)
                    contents[memory.ptr, memory.ptr + memory.nbytes] = memory.numpy()
                    if is_written:
                        self._save(found, label)
            for _, _, array in module_variables(trace):
                self._snapshot.add(array, "a module's variable", is_result=False)
            self._screen(trace, None if has_tables else contents)
            _reading.run_recording(recording, stream)

    def copy(self, target: transfer.Found, source: transfer.Found) -> None:
        with unrecorded():
            self._save(target, "the target of a copy")
            target.array.copy_from(source.array)

    def fill(self, target: transfer.Found, element: bytes) -> None:
        with unrecorded():
            self._save(target, "the target of a fill")
            transfer.fill(target, element)

    def _save(self, found: transfer.Found, label: str) -> None:
        array, is_tensor = found.array, hasattr(found.array, "untyped_storage")
        if not (array.untyped_storage().data_ptr() in self._made if is_tensor else self.has_allocated(found.address)):
            # Only of these two is it known that the function has not just made them.
            self._snapshot.add(array, label, is_result=is_tensor or isinstance(array, Array))


def _weak_view(array: Any) -> Callable[[], Any]:
    """Gives the array again if anyone still has its memory, of which it may be a passing view."""
    if hasattr(array, "untyped_storage"):
        storage, empty = weakref.ref(array.untyped_storage()), array.new_empty(0)
        layout = array.storage_offset(), array.shape, array.stride()
        return lambda: None if (alive := storage()) is None else empty.set_(alive, *layout)
    if isinstance(array, Array) or getattr(array, "base", None) is not None or not hasattr(array, "__weakref__"):
        return lambda: array
    return weakref.ref(array)


def module_variables(trace: Trace) -> Iterator[tuple[Any, str, Array]]:
    """The library, the name and the memory of each variable that the kernels may use."""
    libraries = {}
    for step in trace.steps:
        if step.function is not None:
            library, code, _, has_variables, _ = _reading.code_of(step.function)
            if has_variables:
                libraries[library] = source.read(code)[0]
    for library, image in libraries.items():
        is_text = image.format == "PTX"
        declared = (
            variables.declared(text.without_comments(image.data.decode())) if is_text else binary.variables_in(image)
        )
        for variable in declared or ():
            if allocation := library.variable(trace.device, variable.name):
                yield library, variable.name, _reading.whole(allocation)
