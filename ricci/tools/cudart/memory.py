"""The calls that allocate, free and describe memory."""

from __future__ import annotations

from ctypes import c_int, c_size_t, c_uint, c_uint64

from ricci._core.device.device import device
from ricci.errors import CudaError
from ricci.reference.checks.copies import check_copy
from ricci.reference.decoder.layout import aligned
from ricci.tools.cudart import allocations, streams
from ricci.tools.cudart.allocations import Allocation, Kind
from ricci.tools.cudart.entries import Address, Handle, Origin, Pointer, Size, Unsigned, entry
from ricci.tools.cudart.status import Lacking, Refusal, Status
from ricci.tools.cudart.streams import Stream
from ricci.tools.cudart.structs import Extent, MemLocation, PitchedPtr, PointerAttributes
from ricci.tools.cudart.tasks import Task, Work

_PITCH_ALIGNMENT = 512
_REGISTER = "cudaHostRegister"
_PORTABLE, _MAPPED = 1, 2  # flags that pinned memory always has here


def _allocate(address: Pointer[c_size_t], kind: Kind, nbytes: int, flags: int = 0) -> None:
    address.set(0)
    streams.refuse_during_capture()
    if nbytes:
        allocation = allocations.new(kind, nbytes)
        allocation.flags = flags
        allocation.map()
        address.set(allocation.start)


@entry("cudaMalloc")
def allocate(address: Pointer[c_size_t], nbytes: Size) -> None:
    _allocate(address, Kind.DEVICE, nbytes)


@entry("cudaMallocManaged")
def allocate_managed(address: Pointer[c_size_t], nbytes: Size, flags: Unsigned) -> None:
    _allocate(address, Kind.MANAGED, nbytes)


@entry("cudaHostAlloc")
def allocate_host_with_flags(address: Pointer[c_size_t], nbytes: Size, flags: Unsigned) -> None:
    _allocate(address, Kind.HOST, nbytes, flags)


@entry("cudaMallocHost")
def allocate_host(address: Pointer[c_size_t], nbytes: Size) -> None:
    _allocate(address, Kind.HOST, nbytes)


@entry("cudaMallocPitch")
def allocate_rows(address: Pointer[c_size_t], pitch: Pointer[c_size_t], width: Size, height: Size) -> None:
    pitch.set(aligned(width, _PITCH_ALIGNMENT))
    allocate(address, pitch.get() * height)


@entry("cudaMalloc3D")
def allocate_box(box: Pointer[PitchedPtr], extent: Extent) -> None:
    box.set(PitchedPtr(0, aligned(extent.width, _PITCH_ALIGNMENT), extent.width, extent.height))
    allocate(Pointer(c_size_t, box.address, "box"), box.get().pitch * extent.height * extent.depth)


def _freeable(address: int, call: str) -> Allocation:
    """The allocation that starts here, if this is the call that frees its kind."""
    found = allocations.holding(address) or allocations.stray(address)
    code = Status.HOST_MEMORY_NOT_REGISTERED if call == "cudaHostUnregister" else Status.INVALID_VALUE
    if found is None:
        raise Refusal(f"{address:#x} is not memory that CUDA gave, or it has been freed.", code)
    if found.start != address or found.name:
        raise Refusal(f"{address:#x} is {found.place_of(address)}. Pass an allocation's own address.", code)
    if allocations.holding(address) is None:
        raise Refusal(f"{found} is freed a second time.", code)
    right = "cudaFree" if found.kind != Kind.HOST else "cudaFreeHost"
    right = "cudaHostUnregister" if found.origin.name == _REGISTER else right
    if call != right:
        raise Refusal(f"this is {found}. Use {right}.", code)
    return found


def _free(address: int, call: str) -> None:
    streams.refuse_during_capture()
    if address:
        allocation = _freeable(address, call)
        if not allocation.is_in_graph:
            allocation.forget()
        streams.wait_for_all()
        allocation.unmap(Origin())


@entry("cudaFree")
def free(address: Address) -> None:
    _free(address, "cudaFree")


@entry("cudaFreeHost")
def free_host(address: Address) -> None:
    _free(address, "cudaFreeHost")


@entry(_REGISTER)
def register(address: Address, nbytes: Size, flags: Unsigned) -> None:
    if not address or not nbytes:
        raise Refusal("the pointer is null, or the size is 0.")
    for each in allocations.live():
        if each.start < address + nbytes and address < each.end:
            raise Refusal(f"the range overlaps {each}.", Status.HOST_MEMORY_ALREADY_REGISTERED)
    Allocation(Kind.HOST, address, nbytes).map()


@entry("cudaHostUnregister")
def unregister(address: Address) -> None:
    _free(address, "cudaHostUnregister")


def _pinned(address: int) -> Allocation:
    if (found := allocations.holding(address)) is None or found.kind == Kind.DEVICE:
        raise Refusal(f"{address:#x} is not pinned memory. Use cudaHostAlloc or cudaHostRegister.")
    return found


@entry("cudaHostGetDevicePointer")
def device_pointer(address: Pointer[c_size_t], host: Address, flags: Unsigned) -> None:
    _pinned(host)
    address.set(host)


@entry("cudaHostGetFlags")
def host_flags(flags: Pointer[c_uint], host: Address) -> None:
    flags.set(_pinned(host).flags | _PORTABLE | _MAPPED)


@entry("cudaPointerGetAttributes")
def pointer_attributes(attributes: Pointer[PointerAttributes], address: Address) -> None:
    if found := allocations.holding(address):
        attributes.set(PointerAttributes(found.kind, 0, address, 0 if found.kind == Kind.DEVICE else address))
    else:
        attributes.set(PointerAttributes(0, -2, 0, address))


@entry("cudaMemGetInfo")
def memory_info(unused: Pointer[c_size_t], total: Pointer[c_size_t]) -> None:
    for pointer, value in zip((unused, total), device("cpu").memory_info(), strict=True):
        pointer.set_if_given(value)


def _require_managed(address: int, nbytes: int) -> None:
    found = allocations.holding(address)
    if found is None or found.kind != Kind.MANAGED:
        raise Refusal(f"{address:#x} is not managed memory. Use cudaMallocManaged.")
    if address + nbytes > found.end:
        raise Refusal(f"the range ends {found.place_of(address + nbytes)}.")


@entry("cudaMemPrefetchAsync")
def prefetch(address: Address, nbytes: Size, location: MemLocation, flags: Unsigned, stream: Stream) -> None:
    _require_managed(address, nbytes)


@entry("cudaMemAdvise")
def advise(address: Address, nbytes: Size, advice: int, location: MemLocation) -> None:
    _require_managed(address, nbytes)


@entry("cudaStreamAttachMemAsync")
def attach(stream: Stream, address: Address, nbytes: Size, flags: Unsigned) -> None:
    _require_managed(address, nbytes)


class Allocate(Work):
    node_type = 10

    def __init__(self, allocation: Allocation) -> None:
        self.allocation, self.origin = allocation, allocation.origin

    def run(self, task: Task) -> None:
        if not self.allocation.is_mapped:
            self.allocation.map()
        check_copy(task.chain, self.origin, self.allocation.start, 0, self.allocation.nbytes)


class Free(Work):
    node_type = 11

    def __init__(self, allocation: Allocation) -> None:
        self.allocation, self.origin = allocation, Origin()

    def run(self, task: Task) -> None:
        if not self.allocation.is_mapped:
            raise CudaError(f"{self.allocation} is freed while it is not allocated.", Status.ILLEGAL_ADDRESS)
        assert self.origin
        check_copy(task.chain, self.origin, self.allocation.start, 0, self.allocation.nbytes)
        self.allocation.unmap(self.origin)


def allocate_in_graph(nbytes: int) -> Allocate:
    allocation = allocations.new(Kind.DEVICE, nbytes)
    allocation.is_in_graph = True
    return Allocate(allocation)


@entry("cudaMallocAsync")
def allocate_in_stream(address: Pointer[c_size_t], nbytes: Size, stream: Stream) -> None:
    address.set(0)
    if nbytes:
        work = allocate_in_graph(nbytes) if stream.capture else Allocate(allocations.new(Kind.DEVICE, nbytes))
        if not stream.capture:  # now, so that running out of memory is this call's error
            work.allocation.map()
        address.set(work.allocation.start)
        stream.submit(work)


def free_in_graph(address: Address) -> Free:
    if not (allocation := _freeable(address, "cudaFree")).is_in_graph:
        raise Refusal(f"a graph can free only what a graph allocates, and this is {allocation}.")
    return Free(allocation)


@entry("cudaFreeAsync")
def free_in_stream(address: Address, stream: Stream) -> None:
    if address:
        work = free_in_graph(address) if stream.capture else Free(_freeable(address, "cudaFree"))
        if not work.allocation.is_in_graph:
            work.allocation.forget()
        stream.submit(work)


class Pool(Handle):
    """A pool keeps nothing here, so it has only the attributes that the program sets."""

    noun = "memory pool"

    def __init__(self) -> None:
        super().__init__()
        self.attributes = {1: 1, 2: 1, 3: 1, _RELEASE_THRESHOLD: 0}


_RELEASE_THRESHOLD = 4  # The attributes before it are ints, and those after it are statistics.
_default_pool = _current_pool = Pool()


@entry("cudaMemPoolCreate")
def create_pool(pool: Pointer[c_size_t], properties: Pointer[c_int]) -> None:
    _, _, location = properties.array(3)
    if location != 1:
        raise Lacking("pools of host memory")
    pool.set(Pool().handle)


@entry("cudaMemPoolDestroy")
def destroy_pool(pool: Pool) -> None:
    if pool is _default_pool:
        raise Refusal("the default pool cannot be destroyed.")
    pool.destroy()


@entry("cudaDeviceGetDefaultMemPool")
def default_pool(pool: Pointer[c_size_t], ordinal: int) -> None:
    pool.set(_default_pool.handle)


@entry("cudaDeviceGetMemPool")
def current_pool(pool: Pointer[c_size_t], ordinal: int) -> None:
    pool.set((_current_pool if _current_pool in Pool.live() else _default_pool).handle)


@entry("cudaDeviceSetMemPool")
def set_current_pool(ordinal: int, pool: Pool) -> None:
    global _current_pool
    _current_pool = pool


def _pool_attribute(attribute: int, value: int) -> Pointer[object]:
    if attribute > _RELEASE_THRESHOLD:
        raise Lacking("the statistics of memory pools")
    return Pointer(c_uint64 if attribute == _RELEASE_THRESHOLD else c_int, value, "value")


@entry("cudaMemPoolSetAttribute")
def set_pool_attribute(pool: Pool, attribute: int, value: Address) -> None:
    pool.attributes[attribute] = _pool_attribute(attribute, value).get()


@entry("cudaMemPoolGetAttribute")
def get_pool_attribute(pool: Pool, attribute: int, value: Address) -> None:
    _pool_attribute(attribute, value).set(pool.attributes.get(attribute, 0))


@entry("cudaMemPoolTrimTo cudaMemPoolSetAccess")
def tune_pool(pool: Pool) -> None:
    pass


@entry("cudaMallocFromPoolAsync")
def allocate_from_pool(address: Pointer[c_size_t], nbytes: Size, pool: Pool, stream: Stream) -> None:
    allocate_in_stream(address, nbytes, stream)
