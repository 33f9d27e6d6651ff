"""PyTorch, CuPy and JAX on a GPU, as the tests of ordering use them. Every array is one int32."""

import contextlib
import ctypes

import cupy
import jax
import numpy as np
import torch

SLOW_CYCLES = 1_500_000
SPIN = 'extern "C" __global__ void spin(long long n) { for (long long t = clock64(); clock64() - t < n;); }'


@jax.jit
def _slowly(value, ballast):
    for _ in range(4):
        ballast = jax.numpy.tanh(ballast @ ballast)
    return value + (ballast[:1, 0] > 2).astype("int32")


class Replayable:
    def __init__(self, framework, replay):
        self.framework, self.replay = framework, replay


class Event:
    def __init__(self, cuda, handle):
        self.cuda, self.handle = cuda, ctypes.c_void_p()
        assert cuda.cuEventCreate(ctypes.byref(self.handle), 2) == 0
        assert cuda.cuEventRecord(self.handle, ctypes.c_void_p(handle)) == 0

    def __del__(self):
        self.cuda.cuEventDestroy_v2(self.handle)


class World:
    is_simulated = False

    def __init__(self):
        self.cuda = ctypes.CDLL("libcuda.so.1")
        self.torch_streams = [torch.cuda.Stream() for _ in range(3)]
        self.spin, self.ballast = cupy.RawKernel(SPIN, "spin"), jax.numpy.zeros((2048, 2048))
        self.donating = jax.jit(lambda x: 2 * x + 1, donate_argnums=0)
        for kind in ("torch", "cupy", "jax"):  # loading a kernel waits for the GPU, which would hide a race
            self.read(kind, self.update(kind, self.new(kind, 0, True), True))

    def handle(self, framework):
        return torch.cuda.current_stream().cuda_stream if framework == "torch" else cupy.cuda.get_current_stream().ptr

    def new_handle(self):
        handle = ctypes.c_void_p()
        assert self.cuda.cuStreamCreate(ctypes.byref(handle), 1) == 0
        return handle.value

    def destroy_handle(self, handle):
        assert self.cuda.cuStreamDestroy_v2(ctypes.c_void_p(handle)) == 0

    def record(self, handle):
        return Event(self.cuda, handle)

    def follow(self, handle, event):
        assert self.cuda.cuStreamWaitEvent(ctypes.c_void_p(handle), event.handle, 0) == 0

    def torch_stream(self, index=None, handle=None):
        if handle is not None:
            return torch.cuda.ExternalStream(handle)
        return torch.cuda.default_stream() if index is None else self.torch_streams[index]

    def cupy_stream(self, kind):
        named = {"default": cupy.cuda.Stream.null, "per thread": cupy.cuda.Stream.ptds}
        return named.get(kind) or cupy.cuda.Stream(non_blocking=kind != "blocking")

    def make_current(self, framework, stream):
        if framework == "torch":
            torch.cuda.set_stream(stream)
        else:
            stream.use()
            self.cupy_current = stream  # CuPy itself keeps only a weak reference

    def pause(self, framework):
        if framework == "torch":
            torch.cuda._sleep(SLOW_CYCLES)
        else:
            self.spin((1,), (1,), (np.int64(SLOW_CYCLES),))

    def new(self, kind, value, is_slow=False):
        if kind == "pinned tensor":
            return torch.full((1,), value, dtype=torch.int32, pin_memory=True)
        if kind == "jax":
            host = np.full(1, value, "int32")
            return _slowly(host, self.ballast) if is_slow else jax.device_put(host)
        if is_slow:
            self.pause(kind)
        return (
            torch.full((1,), value, dtype=torch.int32, device="cuda") if kind == "torch" else cupy.full(1, value, "i4")
        )

    def alias(self, framework, array):
        return {"torch": torch.from_dlpack, "cupy": cupy.asarray, "jax": jax.numpy.from_dlpack}[framework](array)

    def update(self, framework, array, is_slow):
        """Makes it `2 * array + 1`. JAX is given the array by donation, and returns another."""
        if framework == "jax":
            return self.donating(array)
        if is_slow:
            self.pause(framework)
        array *= 2
        array += 1
        return array

    def read(self, framework, array):
        return int((array + 0)[0] if framework == "jax" else array[0])

    def upload(self, tensor, pinned):
        """`tensor.copy_(pinned, non_blocking=True)`, or the other way round."""
        self.pause("torch")
        tensor.copy_(pinned, non_blocking=True)

    def take_storage(self, framework, array, how):
        """Frees the memory while the array lives on."""
        if framework == "jax":
            array.delete()
        elif how == "resize":
            array.untyped_storage().resize_(0)
        else:
            array.data = torch.empty(0, dtype=torch.int32, device=array.device)

    def used_on_host(self, address, writes):
        pass

    @contextlib.contextmanager
    def capture(self, framework, graphs):
        """Unlike `torch.cuda.graph`, it does not wait for the GPU first."""
        if framework == "torch":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(self.torch_streams[2]):
                graph.capture_begin(capture_error_mode="thread_local")  # JAX's threads query events at any time
                try:
                    torch.cuda._sleep(1)  # it warns of an empty graph
                    yield
                finally:
                    graph.capture_end()
            graphs.append(Replayable("torch", graph.replay))
            return
        before = cupy.cuda.get_current_stream()
        stream = (before if before.ptr > 2 else cupy.cuda.Stream()).use()
        [cupy.empty(1, "i4") for _ in range(16)]  # fills this stream's pool, as a capture cannot allocate
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeThreadLocal)
        try:
            yield
        finally:
            before.use()  # a `with` block would go back to the default stream, and not to that of the latest `use()`
            graph = stream.end_capture()
        graphs.append(Replayable("cupy", graph.launch))

    @contextlib.contextmanager
    def green_context(self):
        """Yields one of its streams. It has 16 SMs."""
        if not hasattr(self, "green"):
            self.green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
        self.green.set_context()
        try:
            yield self.green.Stream().cuda_stream
        finally:
            torch.cuda.synchronize()
            self.green.pop_context()

    def is_pending(self, handle):
        return self.cuda.cuStreamQuery(ctypes.c_void_p(handle)) != 0

    def verify(self):
        torch.cuda.synchronize()
