"""A test suite as people write them for a GPU. test_triton_session.py runs it under `pytest --ricci`.

Where there is a GPU it runs on that too, which checks that the emulation's answers are the real ones.
"""

import copy
import io
import pickle
import threading

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

GPU = torch.device("cuda", 0)


def test_tensors_know_where_they_are():
    host, gpu = torch.ones(4), torch.ones(4, device="cuda")
    on_gpu = [gpu, gpu[1:], gpu + 1, host.cuda(), host.to(0), host.to(gpu), host.type_as(gpu), gpu.new_zeros(1)]
    on_gpu += [torch.cat([gpu, gpu]), gpu.sort()[1], torch.tensor([1], device=GPU), torch.empty_like(host, device=GPU)]
    on_gpu += [gpu.half(), copy.deepcopy(gpu), gpu * host[0], torch.as_tensor(np.ones(2), device="cuda")]
    on_host = [host, host[1:], host * 2, gpu.cpu(), gpu.to("cpu", torch.half), torch.from_numpy(np.ones(2)) + 1]
    on_host += [
        torch.cat([host, host]),
        torch.zeros_like(gpu, device="cpu"),
        host.clone().copy_(gpu),
        host.pin_memory(),
    ]
    assert [(each.device, each.is_cuda, each.is_cpu) for each in on_gpu] == [(GPU, True, False)] * len(on_gpu)
    assert [(each.device.type, each.is_cuda, each.get_device()) for each in on_host] == [("cpu", False, -1)] * len(
        on_host
    )
    assert torch.empty(1, pin_memory=True).is_pinned() and torch.empty(1, device="meta").device.type == "meta"
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:100")


def test_a_move_is_a_copy():
    array = np.zeros(2)
    host, gpu = torch.from_numpy(array), torch.zeros(2, device="cuda")
    for moved in host.cuda(), torch.as_tensor(array, device="cuda"), torch.asarray(host, device="cuda"), gpu.cpu():
        moved += 1
    assert not array.any() and not gpu.any()
    assert gpu.cuda() is gpu and gpu.to("cuda") is gpu and host.cpu() is host and torch.as_tensor(gpu) is gpu


def test_the_default_device_and_other_threads():
    with torch.device("cuda"):
        assert torch.nn.Linear(2, 2).weight.is_cuda and not torch.ones(1, device="cpu").is_cuda
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(1, device="cuda").is_cuda))
    thread.start()
    thread.join()
    assert made == [True]


class Double(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, grad):
        assert grad.is_cuda and torch.is_autocast_enabled()
        return grad * torch.full((), 2, device="cuda")


def test_training():
    model = torch.nn.Linear(4, 4).to("cuda")
    optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(2, 4, device="cuda")
    with torch.autocast("cuda"):
        y = Double.apply(model(x))
        assert y.softmax(1).dtype == torch.nn.functional.layer_norm(y, [4]).dtype == torch.float32
    y.sum().backward()
    optimizer.step()
    assert y.dtype == torch.float16 and model.bias.grad.is_cuda and model.bias.grad.tolist() == [4] * 4
    saved = io.BytesIO()
    torch.save(model.state_dict(), saved)
    for place in "cpu", "cuda", None:
        assert torch.load(io.BytesIO(saved.getvalue()), map_location=place)["bias"].device.type == (place or "cuda")
    assert not model.cpu().weight.is_cuda
    assert [pickle.loads(pickle.dumps(each)).is_cuda for each in (x, x.cpu())] == [True, False]


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpoints(place, is_reentrant):
    x = torch.ones(2, device=place, requires_grad=True)
    y = checkpoint(lambda x: torch.nn.functional.softmax(x, 0) * (x * x).exp(), x, use_reentrant=is_reentrant)
    y.sum().backward()
    assert y.device == x.grad.device == x.device and x.grad.tolist() == pytest.approx([np.e] * 2)


def test_products_with_a_wider_result():
    x = torch.full((16, 16), 1000.0, dtype=torch.half, device="cuda")
    assert torch.mm(x, x, out_dtype=torch.float32)[0, 0] == 16e6


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_summed_in_float32(dtype):
    def answers(dtype):
        norm = torch.nn.LayerNorm(64, device="cuda", dtype=dtype)
        norm(x.to(dtype)).backward(grad.to(dtype))
        rows = x.to(dtype).view(-1, 2048)
        losses = torch.nn.functional.cross_entropy(rows, rows.argmin(1), reduction="none")
        return norm.weight.grad, norm.bias.grad, rows.log_softmax(1), losses

    torch.manual_seed(0)
    x, grad = torch.randn(2, 2048, 64, device="cuda").to(dtype)
    for narrow, wide in zip(answers(dtype), answers(torch.float64), strict=True):
        assert narrow.is_cuda and narrow.dtype == dtype
        torch.testing.assert_close(narrow.double(), wide, rtol=0.55 * torch.finfo(dtype).eps, atol=1e-3)
    assert x.log_softmax(1, torch.float32).dtype == torch.float32


def test_autocast_widens_weights_and_leaves_custom_operators_alone():
    @torch.library.custom_op("suite::softmax", mutates_args=())
    def softmax(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    x = torch.ones(2, 8, device="cuda", dtype=torch.half)
    with torch.autocast("cuda"):
        for norm in torch.nn.LayerNorm(8), torch.nn.GroupNorm(2, 8):
            assert norm.cuda().half()(x).dtype == torch.float32
        assert torch.ops.suite.softmax(x).dtype == torch.half


def test_random_numbers():
    draws = []
    for _ in range(2):
        torch.cuda.manual_seed(1)
        generator = torch.Generator(device="cuda").manual_seed(2)
        draws.append(torch.rand(4, device="cuda") + torch.rand(4, device="cuda", generator=generator))
    assert torch.equal(*draws) and isinstance(generator, torch.Generator)


def test_kernels_reserve_random_numbers_by_seed_and_offset():
    def reserve():
        state = generator.get_state()
        seed, offset = state.view(torch.int64).tolist()
        state.view(torch.int64)[1] += 8
        generator.set_state(state)
        return seed, offset, torch.rand(1, device="cuda", generator=generator).item()

    torch.cuda.init()
    torch.manual_seed(5)
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    first, saved, state, twin = (
        reserve(),
        torch.cuda.get_rng_state().clone(),
        generator.get_state(),
        generator.clone_state(),
    )
    second = reserve()
    assert first[:2] == (5, 0) and second[0] == 5 and 8 <= second[1] < generator.get_offset() and first[2] != second[2]
    torch.cuda.set_rng_state(saved)
    assert reserve() == second
    generator.set_state(state)
    assert reserve() == second
    generator = twin
    assert reserve() == second


def test_custom_operators_get_their_devices_kernel():
    @torch.library.custom_op("suite::where", mutates_args=(), device_types="cuda")
    def where(x: torch.Tensor) -> torch.Tensor:
        return torch.ones(1, device=x.device) * x.is_cuda

    where.register_kernel("cpu", lambda x: torch.full((1,), 2))
    assert [where(torch.ones(1, device=place)).item() for place in ("cuda", "cpu")] == [1, 2]


def test_properties_streams_and_events():
    properties = torch.cuda.get_device_properties(GPU)
    assert (properties.major, properties.minor) == torch.cuda.get_device_capability() >= (7, 0)
    assert properties.multi_processor_count > 0 and torch.cuda.get_device_name(0) == properties.name
    block = torch.cuda.device_of(torch.ones(1, device="cuda"))
    assert torch.cuda.get_device_name(block) == properties.name and torch.get_device_module() is torch.cuda
    assert 0 < torch.cuda.memory.mem_get_info(device=0)[0] <= properties.total_memory
    assert torch._C._cuda_getCurrentRawStream(0) == torch.cuda.current_stream().cuda_stream
    side, (start, end) = torch.cuda.Stream(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.device(0), torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        start.record()
        torch.ones(1, device="cuda").record_stream(side)
        end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0 and torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.fixture
def kernels():
    triton = pytest.importorskip("triton")
    from support import jit_kernels

    return lambda name: triton.jit(getattr(jit_kernels, name))


def test_a_forgotten_move_is_refused(kernels):
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        kernels("fill")[1,](torch.zeros(1), 1.0)


def test_tables_of_addresses(kernels):
    rows = [torch.zeros(2, device="cuda") for _ in range(3)]
    table = torch.tensor([row[1:].data_ptr() for row in rows], device="cuda")
    kernels("fill_through_tables")[3,](torch.tensor([table.data_ptr()], device="cuda"))
    assert [row.tolist() for row in rows] == [[0, 1]] * 3


def test_a_subclass_gives_its_own_address(kernels):
    class Shifted(torch.Tensor):
        def data_ptr(self):
            return super().data_ptr() + 4

    out = torch.zeros(3, device="cuda")
    kernels("fill")[1,](out.as_subclass(Shifted), 1.0)
    assert out.tolist() == [0, 1, 0]


def test_tritons_benchmarks_and_driver(kernels):
    import triton

    fill, out = kernels("fill"), torch.zeros(1, device=triton.runtime.driver.active.get_active_torch_device())
    assert triton.testing.do_bench(lambda: fill[1,](out, 1.0), warmup=1, rep=1) > 0
    assert triton.testing.do_bench_cudagraph(lambda: fill[1,](out, 2.0), rep=1) > 0
    properties = triton.runtime.driver.active.utils.get_device_properties(out.device.index)
    assert properties["multiprocessor_count"] == torch.cuda.get_device_properties(0).multi_processor_count
    assert out.item() == 2
