"""Stand-ins for PyTorch, CuPy and JAX on the simulator, with the interface of `gpu_world.World`.

They take the frameworks' places in `sys.modules`, so Ricci's own adapters serve them. Each reuses freed memory as soon
as the real one may.
"""

import contextlib
import ctypes
import os
import sys
import threading
import types
import weakref

import numpy as np

from support import foreign
from support.simulator import GREEN, PRIMARY, Simulator, merge, word

JAX_GPU = types.SimpleNamespace(platform="gpu", local_hardware_id=0)
sim = None
pooled = weakref.WeakSet()  # the allocations of PyTorch's graphs
tensors = weakref.WeakSet()
current = None
eager = {}  # a framework's current stream as it was before its capture


def module(name, **members):
    sys.modules[name] = made = types.ModuleType(name)
    vars(made).update(members)
    return made


class Current(threading.local):
    """Each framework's current stream, which belongs to a thread."""

    def __init__(self):
        self.torch, self.cupy = TorchStream(0), CuPyStream(0)

    def __getitem__(self, framework):
        return getattr(self, framework)

    def __setitem__(self, framework, stream):
        setattr(self, framework, stream)


def stream_of(framework):
    return sim.stream(current[framework].handle)


def write(stream, address, rule, what="a framework's kernel"):
    def effect():
        word(address, ctypes.c_int).value = rule(word(address, ctypes.c_int).value)

    sim.queue(stream, what, (address,), (address,), effect)


def describe(address, device_type, shape):
    return foreign.DLTensor(address, (device_type, 0), 1, (0, 32, 1, 0), shape.ctypes.data, None)


class Allocation:
    """Of a caching allocator, or borrowed from `owner`."""

    is_fixed = False  # as a storage is once NumPy has viewed it

    def __init__(self, framework, is_pinned=False, address=None, owner=None):
        self.framework, self.owner, self.is_borrowed, self.recorded = framework, owner, owner is not None, []
        self.address = address or sim.allocate(f"an array of {framework}", is_pinned)
        self.pool = stream_of(framework).capture if framework == "torch" and not self.is_borrowed else None

    _cdata = property(id)

    def nbytes(self):
        return 4 if self.address else 0

    def resizable(self):
        return not (self.is_borrowed or self.is_fixed)

    def resize_(self, nbytes):
        address, self.address = self.address, None
        if address is None or self.is_borrowed:
            return
        if self.pool:  # the graph's pool reuses it later in the capture, and keeps it afterwards
            if self.pool in sim.captures:
                sim.queue(self.pool.origin, "the reuse of a temporary", (), (address,))
            return
        clock = dict(sim.host)
        if not sim.find(address).is_pinned:
            merge(clock, sim.stream(eager.get(self.framework, current[self.framework]).handle).clock)
        for handle in self.recorded:  # PyTorch records an event on each now
            if "cupy" in eager and (sim.find(address).is_pinned or sim.stream(handle).capture):
                sim.errors.append("PyTorch's free met CuPy's capture")
            merge(clock, sim.stream(handle).clock)
        sim.free(address, clock, f"a free by {self.framework}")

    def __del__(self, is_finalizing=sys.is_finalizing):
        if not is_finalizing():  # Ricci may have the last reference to a pinned one
            self.resize_(0)


class TorchStream:
    device_index, device = 0, "cuda:0"

    def __init__(self, handle, is_wrapped=False):
        self.handle = self.cuda_stream = handle
        self.stream_id = handle if is_wrapped or not handle else 2 * handle + 1


class Tensor:
    __dlpack_c_exchange_api__ = foreign.exchange_capsule(lambda: current["torch"].handle)
    dtype = "int32"

    def __init__(self, storage, versions=None):
        self.storage, self.shape, self.versions = storage, np.ones(1, "int64"), versions or [0]
        self.is_cuda = not sim.find(storage.address).is_pinned
        tensors.add(self)

    @property
    def tensor(self):
        return describe(self.storage.address, 2 if self.is_cuda else 1, self.shape)

    _version = property(lambda self: self.versions[0])

    def detach(self):
        return Tensor(self.storage, self.versions)

    is_inference = is_conj = is_neg = staticmethod(lambda: False)
    size = stride = staticmethod(lambda: (1,))
    storage_offset, element_size = staticmethod(lambda: 0), staticmethod(lambda: 4)

    def untyped_storage(self):
        return self.storage

    def record_stream(self, stream):
        self.storage.recorded.append(stream.handle)

    def __dlpack_device__(self):
        return 2 if self.is_cuda else 1, 0


class Byte:
    """The view of a pinned storage that Ricci copies from."""

    def set_(self, storage, offset, shape):
        self.storage = storage
        return self

    def to(self, device, non_blocking):
        self.storage.recorded.append(current["torch"].handle)


@contextlib.contextmanager
def torch_stream_block(stream):
    before, current["torch"] = current["torch"], stream
    yield
    current["torch"] = before


class CuPyStream:
    _foreign_stream_ref, device_id = None, -1

    def __init__(self, handle):
        self.handle = self.ptr = handle

    def __del__(self):
        if self.handle > 2:
            sim.cuStreamDestroy(self.handle)


class CuPyArray:
    dtype, shape, _c_contiguous = np.dtype("int32"), (1,), True

    def __init__(self, storage):
        self.storage = storage

    @property
    def data(self):
        memory = None if self.storage.is_borrowed else self.storage
        return types.SimpleNamespace(ptr=self.storage.address, device_id=0, mem=memory)

    @property
    def __cuda_array_interface__(self):
        layout = {"version": 3, "shape": (1,), "typestr": "<i4", "data": (self.storage.address, False)}
        return layout | {"stream": current["cupy"].handle or 1}


class JaxArray:
    """Made on `stream`, which is the compute stream or that of uploads."""

    aval = types.SimpleNamespace(shape=(1,), dtype=np.dtype("int32"))
    sharding = types.SimpleNamespace(device_set=[JAX_GPU], memory_kind="device")

    def __init__(self, storage, stream):
        self.storage, self.ready = storage, sim.position(stream)

    def is_deleted(self):
        return "storage" not in vars(self)

    def is_ready(self):
        if self.is_deleted():
            sim.errors.append("JAX crashes when a deleted array is asked whether it is ready")
        sim.require_relaxed()
        return not sim.query(self.ready[1])

    def block_until_ready(self):
        sim.wait_for(self.ready[1])
        return self

    def unsafe_buffer_pointer(self):
        return self.storage.address

    @property
    def __cuda_array_interface__(self):
        return {"version": 2, "shape": (1,), "typestr": "<i4", "data": (self.storage.address, True)}

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        sim.require_relaxed()
        if stream is None:
            sim.wait_for(self.ready[1])
        else:
            sim.follow(sim.stream(stream), self.ready)
        return foreign.gpu_capsule(self.storage.address, self.storage)

    def use(self):
        sim.follow(stream_of("jax"), self.ready)
        return self.storage.address

    def __del__(self):
        merge(stream_of("jax").clock, self.ready[1])  # JAX does not free what it is still uploading


def increment_version(tensor):
    tensor.versions[0] += 1


def storage_use_count(address):
    return 1 + sum(id(each.storage) == address for each in tensors)


def memory_snapshot():
    return [{"address": each.address, "total_size": 4, "segment_pool_id": (1, 0)} for each in pooled if each.address]


def install_modules():
    cuda = module(
        "torch.cuda",
        is_initialized=lambda: True,  # with no private flag, so that the public route is tested
        current_stream=lambda index: current["torch"],
        default_stream=lambda index: TorchStream(0),
        ExternalStream=lambda handle, index: TorchStream(handle, is_wrapped=True),
        stream=torch_stream_block,
        get_allocator_backend=lambda: "native",
        memory_snapshot=memory_snapshot,
    )
    autograd = types.SimpleNamespace(graph=types.SimpleNamespace(increment_version=increment_version))
    layers = types.SimpleNamespace(Parameter=Tensor)
    torch = module("torch", Tensor=Tensor, Stream=TorchStream, cuda=cuda, autograd=autograd, nn=layers)
    torch._C = types.SimpleNamespace(_storage_Use_Count=storage_use_count)
    torch.empty, torch.uint8 = lambda *shape, **options: Byte(), "uint8"
    module("cupy", ndarray=CuPyArray)
    module("cupy.cuda.memory", PooledMemory=Allocation)
    module("cupy.cuda", Stream=CuPyStream, get_current_stream=lambda index: current["cupy"])

    def buffer_callback(callback, *arguments, **options):
        def run():
            assert not sim.captures
            callback(types.SimpleNamespace(stream=current["jax"].handle), None)
            return types.SimpleNamespace(block_until_ready=lambda: None)

        return run

    module(
        "jax",
        Array=JaxArray,
        local_devices=lambda: [JAX_GPU],
        jit=lambda function, **options: function,
        ShapeDtypeStruct=lambda *arguments: None,
        sharding=types.SimpleNamespace(SingleDeviceSharding=lambda device: None),
        ensure_compile_time_eval=contextlib.nullcontext,
        disable_jit=contextlib.nullcontext,
    )
    module("jax._src.xla_bridge", backends_are_initialized=lambda: True)
    module("jax.experimental")
    module("jax.experimental.buffer_callback", buffer_callback=buffer_callback)


class Replayable:
    def __init__(self, framework, graph):
        self.framework, self.graph = framework, graph

    def replay(self):
        sim.replay(self.graph, current[self.framework].handle)

    def __del__(self):
        sim.destroy_graph(self.graph)


class World:
    is_simulated = True

    def __init__(self):
        """Make one before anything has started Ricci's driver."""
        global sim, current
        self.sim = sim = Simulator(ctypes.CDLL(os.environ["RICCI_LIBCUDA"]))
        self.torch_streams = [TorchStream(sim.new_stream()) for _ in range(3)]
        self.uploads, self.imports = sim.new_stream(), sim.new_stream()
        current, Current.jax = Current(), TorchStream(sim.new_stream())
        install_modules()

    def handle(self, framework):
        return current[framework].handle

    def new_handle(self):
        return sim.new_stream()

    def destroy_handle(self, handle):
        sim.cuStreamDestroy(handle)

    def record(self, handle):
        return sim.position(sim.stream(handle))

    def follow(self, handle, event):
        sim.follow(sim.stream(handle), event)

    def torch_stream(self, index=None, handle=None):
        if handle is not None:
            return TorchStream(handle, is_wrapped=True)
        return TorchStream(0) if index is None else self.torch_streams[index]

    def cupy_stream(self, kind):
        named = {"default": 0, "per thread": 2}
        return CuPyStream(named[kind] if kind in named else sim.new_stream(kind == "blocking"))

    def make_current(self, framework, stream):
        current[framework] = stream

    def new(self, kind, value, is_slow=False):
        if kind == "pinned tensor":
            storage = Allocation("torch", is_pinned=True)
            word(storage.address, ctypes.c_int).value, storage.is_fixed = value, value % 2 == 1
            return Tensor(storage)
        storage, stream = Allocation(kind), stream_of(kind)
        if storage.pool:
            pooled.add(storage)
        if kind == "jax" and not is_slow:
            stream = sim.stream(self.uploads)
        write(stream, storage.address, lambda _: value)
        return JaxArray(storage, stream) if kind == "jax" else {"torch": Tensor, "cupy": CuPyArray}[kind](storage)

    def alias(self, framework, array):
        if framework == "cupy":
            interface = array.__cuda_array_interface__
            sim.wait_for(sim.clock_of(sim.stream(interface["stream"])))
            return CuPyArray(Allocation("cupy", address=interface["data"][0], owner=array))
        stream = self.imports if framework == "jax" else self.handle("torch") or 1
        storage = Allocation(framework, address=array.ptr, owner=array.__dlpack__(stream=stream))
        return JaxArray(storage, sim.stream(stream)) if framework == "jax" else Tensor(storage)

    def update(self, framework, array, is_slow):
        """Makes it `2 * array + 1`. JAX is given the array by donation, and returns another."""
        if framework != "jax":
            write(stream_of(framework), array.storage.address, lambda x: 2 * x + 1)
            return array
        assert sys.getrefcount(array.storage) == 2, "JAX refuses to donate an array that has an external reference"
        write(stream_of("jax"), array.use(), lambda x: 2 * x + 1, "a donation")
        return JaxArray(vars(array).pop("storage"), stream_of("jax"))

    def read(self, framework, array):
        address = array.use() if framework == "jax" else array.storage.address
        sim.queue(stream_of(framework), "a framework's read", (address,))
        sim.wait_for(stream_of(framework).clock)
        return word(address, ctypes.c_int).value

    def upload(self, tensor, pinned):
        """`tensor.copy_(pinned, non_blocking=True)`, or the other way round."""
        sim.cuMemcpyAsync(tensor.storage.address, pinned.storage.address, 4, self.handle("torch"))

    def take_storage(self, framework, array, how):
        """Frees the memory while the array lives on."""
        if framework == "jax":
            array.use()
        if how == "resize" and array.storage.resizable():
            array.storage.resize_(0)
        else:
            array.storage = Allocation("jax" if framework == "jax" else "torch")

    def used_on_host(self, address, writes):
        sim.host_use(address, writes)

    @contextlib.contextmanager
    def capture(self, framework, graphs):
        eager[framework] = current[framework]
        if framework == "torch":
            current["torch"] = self.torch_streams[2]
        elif current["cupy"].handle <= 2:
            current["cupy"] = self.cupy_stream("blocking")
        graph = sim.begin_capture(self.handle(framework))
        try:
            yield
        finally:
            sim.end_capture(graph)
            current[framework] = eager.pop(framework)
        graphs.append(Replayable(framework, graph))

    @contextlib.contextmanager
    def green_context(self):
        """Yields one of its streams."""
        sim.library.cuCtxSetCurrent(ctypes.c_size_t(GREEN))
        try:
            yield sim.new_stream(context=GREEN)
        finally:
            sim.wait_for_device()
            sim.library.cuCtxSetCurrent(ctypes.c_size_t(PRIMARY))

    def is_pending(self, handle):
        return not sim.is_over(sim.stream(handle).clock)

    def is_freed(self, address):
        return sim.find(address) is None or sim.find(address).is_freed

    def verify(self):
        """Raises for whatever the simulator has seen, and starts afresh. Call it after `ricci.synchronize()`."""
        errors, sim.errors = sim.errors, []
        if not sim.is_over(sim.everything):
            errors.append("work is pending after a wait for the device")
        sim.forget_history()
        assert not errors, errors[0]
