"""What the frameworks' stand-ins cannot show: the real allocators, compilers and timers."""

import gc
import weakref

import numpy as np
import pytest
from support import schedules
from support.effort import eventually
from support.kernels import from_cuda

import ricci
import ricci.lang

pytestmark = pytest.mark.gpu

LATE = """KERNEL k(const void* x, int* y, long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;);
    *y = *(const volatile unsigned char*)x;
}"""
SLOW = 200_000_000  # cycles


@pytest.fixture
def late():
    kernel = from_cuda(LATE)
    kernel[1, 1](ricci.zeros(1, "uint8"), ricci.zeros(1, "int32"), 0)
    return kernel


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int8", "bool", "complex64"])
@pytest.mark.parametrize("fate", ["donated", "deleted"])
@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_jax_array_can_go_right_after_a_launch(jax, late, dtype, fate, is_chosen):
    pattern = np.ones(4096, "uint8").view(jax.numpy.dtype(dtype))
    clear = jax.jit(lambda x: jax.numpy.zeros_like(x) * x, donate_argnums=0)
    clear(jax.device_put(pattern)).block_until_ready()
    x, out = jax.device_put(pattern), ricci.zeros(1, "int32")
    late.configure(1, 1, stream=ricci.Stream() if is_chosen else None)(x, out, SLOW // 4)
    others = [clear(x)] if fate == "donated" else [x.delete(), *(jax.device_put(0 * pattern) for _ in range(8))]
    assert out.numpy()[0] == 1 and others


def test_a_jax_array_that_is_still_being_uploaded_is_waited_for(jax):
    for value in range(1, 5):
        x, out = jax.device_put(np.full(1 << 26, value, "int32")), ricci.zeros(1, "int64")
        ricci.templates.sum("int32")(x, out)
        assert out.numpy()[0] == value << 26


def test_jaxs_stream_is_found_while_a_function_is_being_traced(jax):
    from ricci._core.memory.adapters.jax import find_compute_stream

    found = []
    jax.make_jaxpr(lambda x: found.append(find_compute_stream(0)) or x)(1.0)
    assert found == [find_compute_stream(0)] != [None]


@pytest.mark.parametrize("is_raw", [False, True])
def test_storage_that_is_resized_under_a_launch_is_not_reused(torch, world, late, is_raw):
    x, out = torch.ones(4096, dtype=torch.uint8, device="cuda"), ricci.zeros(1, "int32")
    stream, address = world.new_handle() if is_raw else ricci.Stream(), x.data_ptr()
    late.configure(1, 1, stream=stream)(x, out, SLOW)
    world.destroy_handle(stream) if is_raw else stream.close()
    x.untyped_storage().resize_(0)
    others = [torch.zeros(4096, dtype=torch.uint8, device="cuda") for _ in range(8)]
    assert address not in [each.data_ptr() for each in others] and out.numpy()[0] == 1


@pytest.mark.parametrize("is_chosen", [False, True])
def test_pinned_storage_that_is_resized_under_a_launch_is_not_reused(torch, late, is_chosen):
    x, out = torch.ones(4096, dtype=torch.uint8, pin_memory=True), ricci.zeros(1, "int32")
    late.configure(1, 1, stream=ricci.Stream() if is_chosen else None)(x, out, SLOW)
    x.untyped_storage().resize_(0)
    others = [torch.zeros(4096, dtype=torch.uint8, pin_memory=True) for _ in range(8)]
    assert out.numpy()[0] == 1 and others


def test_a_capture_reuses_its_temporaries_and_keeps_the_rest(torch):
    add, graph, addresses = ricci.templates.vector_add(), torch.cuda.CUDAGraph(), set()
    one = torch.ones(1 << 18, device="cuda")
    storage = weakref.ref(one.untyped_storage())
    with torch.cuda.graph(graph):
        x = one
        for _ in range(20):
            add(x, one, x := torch.empty_like(one))
            addresses.add(x.data_ptr())
    del one
    spoiler = torch.zeros(1 << 18, device="cuda")
    graph.replay()
    assert len(addresses) == 2 and (x == 21).all() and storage() is not None and not spoiler.any()


def test_an_operator_works_in_the_graphs_of_torch_compile(torch):
    @torch.library.custom_op("ricci_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        ricci.templates.vector_add()(x, x, y := torch.empty_like(x))
        return y

    twice.register_fake(lambda x: torch.empty_like(x))
    compiled = torch.compile(lambda x: twice(twice(x)), backend="cudagraphs")
    for value in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        assert compiled(torch.full((8,), float(value), device="cuda")).tolist() == [4 * value] * 8


def test_a_captured_function_goes_with_its_graph(torch):
    module = ricci.lang.loads("fn f<N>(x: f32[N], at: i32[N]) -> f32[N] { gather(x, at) + 1 }")
    x, at, graph = (
        torch.ones(4, device="cuda"),
        torch.zeros(4, dtype=torch.int32, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    gc.collect()  # compiling would, and PyTorch's capture does not survive the end of an earlier test's graph
    with torch.cuda.graph(graph):
        module.f(x, at, donate="x")
    sites = weakref.ref(module.f._caller.recent[-1].executable.sites)
    del module
    ricci.lang.loads("fn g(x: f32[4], at: i32[4]) -> f32[4] { gather(x, at) }").g(x, at)  # the thread's latest
    gc.collect()
    ricci.synchronize()
    graph.replay()
    assert x.tolist() == [2] * 4 and sites() is not None
    del graph
    assert eventually(lambda: sites() is None)


def test_a_framework_can_wait_for_a_chosen_stream_inside_its_capture(torch):
    x, side, graph = torch.ones(4, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ricci.templates.vector_add().kernel.configure(1, 32, stream=side)(x, x, x, 4)
        torch.cuda.current_stream().wait_stream(side)
        x += 1
    graph.replay()
    assert x.tolist() == [3] * 4


@pytest.mark.parametrize("way", ["plain", "replay", "batch", "graph"])
def test_a_green_context_limits_the_sms(torch, world, way):
    source = """KERNEL k(int* seen) {
        unsigned sm; asm("mov.u32 %0, %%smid;" : "=r"(sm)); __nanosleep(20000); seen[sm] = 1;
    }"""
    launcher, batch = from_cuda(source).configure(2048, 256, replay=way == "replay"), ricci.Batch()
    seen = ricci.zeros(256, "int32")

    def count():
        for _ in range(3):
            launcher(seen.fill(0)) if way in ("plain", "replay") else batch.add(launcher, seen.fill(0))
            batch.graph().launch() if way == "graph" else batch.submit()
        return seen.numpy().sum()

    assert count() > 16
    with world.green_context():
        assert count() == 16


@pytest.mark.parametrize("kind", ["own", "torch", "handle"])
def test_a_benchmark_measures_work_on_any_stream(world, kind):
    peek, out = schedules.Code().module["peek"], ricci.zeros(1, "int32")
    stream = {"own": ricci.Stream, "torch": lambda: world.torch_stream(0), "handle": world.new_handle}[kind]()
    for ns in (20_000, 2_000_000):
        there, here = (peek.configure(1, 1, stream=each) for each in (stream, None))
        times = [ricci.benchmark(lambda f=f, ns=ns: f(out, ns), rounds=20).median_us for f in (there, here)]
        assert min(times) >= ns / 1000 - 2  # the kernel itself waits that long
