"""Reads the core's recordings into steps, and makes Arrays of memory that Ricci did not allocate."""

from bisect import bisect_right

from libc.stdint cimport uint64_t

from ricci._core.device.device cimport Device
from ricci._core.device.frameworks cimport Framework
from ricci._core.device.handles cimport borrowed_stream
from ricci._core.device.stream cimport Stream, captured_stream
from ricci._core.launch.library cimport Function
from ricci._core.launch.packing cimport BYTES, INTEGER, POINTER, SIZED, WORD, Layout, Slot
from ricci._core.launch.recording cimport LISTED, Recording, Use
from ricci._core.launch.sequence cimport Node
from ricci._core.launch.shape cimport Shape, check_on_device
from ricci._core.launch.tensor_map cimport TensorMap
from ricci._core.memory.allocation cimport Allocation, borrow
from ricci._core.memory.array cimport ArrayBase
from ricci._core.memory.views cimport Reader, find_reader
from ricci._driver cimport CUstream

from ricci import dtypes
from ricci.runtime.memory import Array
from ricci.tracing import steps


def read_launches(Recording recording not None):
    """The device, and for each launch its `Step` without uses, its layout, and its arrays.

    An array comes with whether it is written, and its label. Last is whether any address goes through memory.
    """
    cdef Node node
    cdef Use use
    cdef Slot slot
    cdef Layout layout
    launches, starts = [], []
    for node in recording.sequence.nodes[:recording.sequence.count]:
        layout, parameters = <Layout>node.layout, []
        for slot in layout.slots[:layout.count]:
            alignment = slot.misalignment + 1 if slot.kind == POINTER else 1
            may_point = slot.kind in (INTEGER, WORD, POINTER, SIZED, BYTES)
            parameters.append(steps.Parameter(slot.offset, slot.size, alignment, may_point))
        data = recording.sequence.arena[node.offset : node.offset + node.nbytes]
        shape = (<char*>&node.shape)[:sizeof(Shape)]
        step = steps.Step(steps.Kind.LAUNCH, <str>node.name, data, parameters, (), <object>node.function, shape, (), [])
        launches.append((step, layout, []))
        starts.append(node.offset)
    maps, has_tables = list(recording.raw_maps), False
    for use in recording.uses[:recording.count]:
        array = <object>use.array
        if use.allocation != NULL:
            array = reopened(array, <Allocation>use.allocation)
        has_tables |= use.placement == LISTED
        entry = array, use.written, <str>use.slot.label
        launches[bisect_right(starts, use.offset) - 1][2].append(entry)
        if type(<object>use.value) is TensorMap:
            maps.append((use.offset, <object>use.value))
    for offset, tensor_map in maps:
        at = bisect_right(starts, offset) - 1
        launches[at][0].maps.append((offset - starts[at], (<TensorMap>tensor_map).layout.address))
    return recording.sequence.device, launches, has_tables


def run_recording(Recording recording not None, stream):
    recording.run(stream, None, True)


cdef ArrayBase reopened(ArrayBase array, Allocation allocation):
    return Array(allocation, array.address - allocation.memory.address, array.shape, array.dtype, array.code)


def private_view(ArrayBase array not None):
    """A view that stays open when the user closes the array."""
    return reopened(array, array.open_allocation())


def whole(Allocation allocation not None):
    """All its bytes."""
    dtype = dtypes.to_numpy("uint8")
    return Array(allocation, 0, (allocation.memory.nbytes,), dtype, dtypes.code_of(dtype))


def check_of(Allocation allocation not None):
    """What raises if the work that filled it went wrong; None if nothing does."""
    return allocation.check


def array_at(kind, Device device not None, uint64_t address, tuple shape, dtype, owner=None):
    """An array of memory that is not Ricci's. If it lies in `owner`, it is ordered like that array."""
    cdef Reader reader
    cdef Allocation allocation = borrow(device, address, 0, owner, None)
    if owner is not None:
        find_reader(owner, &reader)
        if reader.framework != NULL:
            allocation.framework, allocation.donor = <Framework>reader.framework, owner
    allocation.memory.keeper_waits = True
    array = kind(allocation, 0, shape, dtype, dtypes.code_of(dtype))
    allocation.memory.nbytes = array.nbytes
    return array


def stream_with_handle(Device device not None, size_t handle):
    """A `Stream` for a `with` block, in which launches go to someone else's stream."""
    with device:
        stream = Stream()
    (<Stream>stream).stream = borrowed_stream(device, <CUstream>handle)
    return stream


def is_capturing(Device device not None):
    return captured_stream(device) is not None


def code_of(Function function not None):
    """The function's library, its code, its entry's name, and whether it reads and writes variables.

    The library and the code are None for a borrowed function.
    """
    image = function.library.loaded.image if function.library is not None else None
    return function.library, image, function.entry, function.variables is not None, function.writes_variables


def check_shape(Function function not None, bytes shape not None, str name):
    """Also opts in to the shared memory and the cluster that the shape needs."""
    check_on_device(<Shape*><char*>shape, function, name)
