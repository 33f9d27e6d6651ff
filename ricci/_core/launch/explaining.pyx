"""Takes a call through the launch's own steps, up to the first that would queue work."""

from cpython.object cimport PyObject

from ricci._core.device.device cimport Device
from ricci._core.device.flags cimport LaunchFlags, launch_flags
from ricci._core.device.recorder cimport current_recorder
from ricci._core.device.timeline cimport StreamHandle
from ricci._core.launch.fast_path cimport PackedCall, pack_call, release_call
from ricci._core.launch.launcher cimport (
    LastFunction,
    Launcher,
    check_count,
    expanded,
    is_on_one_stream,
    is_usual,
    prepare,
)
from ricci._core.launch.packing cimport Layout, Slot, pack_arguments
from ricci._core.memory.one_stream cimport OneStream
from ricci._core.memory.operands cimport Operand, Operands, drop_operands, operands_device, start_operands
from ricci._core.memory.ordering cimport KERNEL, find_capture, plan_work
from ricci._core.memory.views cimport FORM_ADAPTED, OWN, Reader, all_readers, find_reader

from ricci._base.wording import type_name
from ricci._core.launch.explanation import Explanation


cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object sequence)


cdef LaunchFlags* flags = launch_flags()


def explain(Launcher launcher not None, args):
    cdef Operands operands
    cdef Slot slot
    cdef StreamHandle captured, stream
    if launcher.kernel is not None and launcher.kernel.convention is not None:
        args = expanded(launcher, PySequence_Fast_ITEMS(args), len(args))
    check_count(launcher, len(args))
    cdef Layout layout = launcher.kernel.layout
    cdef bytearray room = bytearray(layout.count * sizeof(void*) + layout.nbytes + 1)
    cdef char* packed = <char*>room + layout.count * sizeof(void*)
    start_operands(&operands, launcher.stream)
    try:
        pack_arguments(layout, PySequence_Fast_ITEMS(args), packed, <void**><char*>room, &operands)
        device = operands_device(&operands)
        prepare(launcher, device)
        work = plan_work(&operands, device, KERNEL)
        captured = None if device.driver.is_synchronous else find_capture(work)
        stream = work.stream if captured is None or work.user_chose else captured
        reason = find_reason(launcher, &operands, device, captured is not None)
    finally:
        drop_operands(&operands)
    parameters = []
    for slot in layout.slots[:layout.count]:
        parameters.append((<str>slot.label, packed[slot.offset:slot.offset + slot.size]))
    path = "general" if reason else "direct" if is_direct(launcher, args) else "ordered"
    return Explanation(
        launcher.kernel.name, launcher.grid, launcher.block, launcher.shape.shared, device, <size_t>stream.handle,
        tuple(parameters), path, reason,
    )


cdef str find_reason(Launcher launcher, Operands* operands, Device device, bint is_captured):
    """Why the call would run Python; None if it would not."""
    cdef Operand operand
    cdef Reader reader
    if device.driver.wants_extents:
        return f"{device} runs the kernel itself on the CPU."
    if is_captured or current_recorder() is not None:
        return "a graph is being captured, and would record it."
    if flags.sanitizers:
        return "ricci.sanitize checks each launch on copies first."
    if flags.waits_for_each:
        return "RICCI_SYNC is set, so each launch waits for its kernel."
    for operand in operands.items[:operands.count]:
        if operand.ran_python and operand.origin == OWN:
            return f"{<str>operand.label}: the list's addresses must be copied to the device."
        if operand.ran_python:
            find_reader(<object>operand.array, &reader)
            how = (
                "is not ready, or is not plain and whole on one GPU, so it is read through its library's Python"
                if reader.form == FORM_ADAPTED else "has no DLPack exchange table, so it is read in Python"
            )
            return f"{<str>operand.label}: this {type_name(<object>operand.array)} {how}."
    convention = launcher.kernel.convention
    for position, expander in enumerate(convention.expanders if convention is not None else ()):
        if type(getattr(type(expander), "__call__", None)).__name__ == "function" and not hasattr(expander, "constant"):
            return f"argument {position + 1} ({convention.params[position]}) is turned into parameters in Python."
    return None


cdef bint is_direct(Launcher launcher, object args) except -1:
    cdef PackedCall call
    cdef OneStream stream
    cdef LastFunction recent = launcher.kernel.recent
    if not is_usual(launcher, &recent, len(args)):
        return False
    function = <object>recent.function  # no-cython-lint; another thread may close its module
    call.readers, call.wants_fingerprints = all_readers(), False
    try:
        return (
            pack_call(&call, recent.slots, PySequence_Fast_ITEMS(args), len(args), recent.device)
            and is_on_one_stream(launcher, &recent, &call, &stream, flags)
        )
    finally:
        release_call(&call)
