"""The reference device as a device: when it is chosen, and what memory it takes."""

import multiprocessing
import pickle
import threading

import numpy as np
import pytest
from support.echo import echo_ptx
from support.kernels import HEADER, from_ptx, ptx
from support.standin import run_python, run_script

import ricci

NO_DRIVER = "import ricci; from ricci._base import libcuda; libcuda.NAMES = ('libnothing.so.1',)\n"
INCREMENT = "mad.wide.u32 %d1, %r0, 4, %d0; red.global.add.f32 [%d1], 1.0;"


def test_it_presents_itself_as_sm_90(reference):
    assert (reference.is_reference, reference.target, reference.compute_capability) == (True, "sm_90", (9, 0))
    assert reference not in ricci.devices()
    assert pickle.loads(pickle.dumps(reference)) is reference
    assert reference.ptx_versions()[:2] == [(7, 8), (8, 0)]
    assert (8, 9) not in reference.ptx_versions()
    ricci.load(ptx("").replace("sm_90", "sm_90a"))["k"][1, 1](None)
    with pytest.raises(ricci.PtxError, match="for sm_100a, but the reference device is sm_90"):
        ricci.load(ptx("").replace("sm_90", "sm_100a").replace("8.0", "8.8"))


def test_without_a_driver_it_is_used_with_one_warning():
    script = NO_DRIVER + "print(ricci.zeros(2, 'int8').numpy(), ricci.device(), ricci.devices()); ricci.synchronize()"
    result = run_python("-W", "always", "-c", script, library=None)
    assert result.stdout == "[0 0] the reference device []\n"
    assert result.stderr.count("Warning") == 1
    assert result.stderr.startswith("<string>:2: RuntimeWarning: No NVIDIA driver")
    assert run_python("-c", script, library=None, RICCI_DEVICE="cpu").stderr == ""
    assert "DriverNotFound" in run_python("-c", script, library=None, RICCI_DEVICE="cuda").stderr


def test_the_setting_wins_over_a_gpu_and_a_with_block_over_the_setting():
    script = "import ricci; ricci.devices(); print(ricci.device())\nwith ricci.device(1): print(ricci.device().index)"
    assert run_script(script, RICCI_DEVICE="cpu") == "the reference device\n1\n"


def test_host_arrays_do_not_select_it(standin):
    with pytest.raises(ricci.ArgumentError, match="not pinned"):
        from_ptx(INCREMENT)[1, 1](np.zeros(1, "float32"))


def test_its_arrays_do_select_it_and_do_not_mix_with_a_gpus(standin):
    with ricci.device("cpu"):
        own, pinned = ricci.zeros(2, "float32"), ricci.pinned(2, "float32")
    from_ptx(INCREMENT)[1, 2](own)
    assert own.numpy().tolist() == ricci.array(own).numpy().tolist() == [1, 1]
    with pytest.raises(ricci.ArgumentError, match="is on GPU 0 .* is on the reference device"):
        ricci.load(echo_ptx(["u64", "u64"]))["echo"][1, 1](own, ricci.array(own))
    with pytest.raises(ricci.ArgumentError, match="pinned on the reference device"):
        from_ptx(INCREMENT)[1, 2](pinned)
    assert not standin.log("launch")


def test_numpy_and_torch_arrays_are_its_memory(reference, torch):
    array, tensor, own = np.zeros(4, "float32"), torch.zeros(4, requires_grad=True), ricci.zeros(4, "float32")
    views = np.asarray(own), np.from_dlpack(own), torch.from_dlpack(own)
    with ricci.Stream():
        for each in (array, tensor, own, *views):
            from_ptx(INCREMENT)[1, 3](each)
    assert array.tolist() == tensor.tolist() == [1, 1, 1, 0]
    assert all(view.tolist() == [4, 4, 4, 0] for view in views)


def test_arguments_may_overlap(reference):
    x = np.arange(12, dtype="float32")
    ricci.templates.vector_add().over(4)(x[:4], x[2:6], x[8:], 4)
    assert x[8:].tolist() == [2, 4, 6, 8]


def test_memory_is_counted_and_given_back(reference):
    reference.synchronize()
    free, total = reference.memory_info()
    with ricci.zeros(1 << 20, "int8"), ricci.load(f"{HEADER}.global .b8 data[1000];"):
        assert reference.memory_info() == (free - (1 << 20) - 1000, total)
    assert reference.memory_info()[0] >= free
    with pytest.raises(ricci.CudaError, match="OUT_OF_MEMORY.*bytes are free"):
        ricci.empty(total + 1, "int8")


def test_atomics_hold_across_python_threads(reference):
    launcher, total = from_ptx(INCREMENT)[2000, 1], ricci.zeros(1, "float32")
    threads = [threading.Thread(target=launcher.repeat, args=(20, total)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert total.numpy() == 4 * 20 * 2000


def test_the_hosts_float_settings_do_not_leak_in_or_out(reference, torch):
    bits = np.zeros(2, "uint32")
    kernel = from_ptx("mul.rn.f32 %f0, 0f00800000, 0.5; add.rp.f32 %f1, 1.0, 1e-30; st.v2.f32 [%d0], {%f0, %f1};")
    torch.set_flush_denormal(True)
    try:
        kernel[1, 1](bits)
    finally:
        torch.set_flush_denormal(False)
    assert bits.tolist() == [0x00400000, 0x3F800001]
    assert np.float32(1) + np.float32(1e-30) == 1


def _increment_in_child(kernel, answers):
    x = np.zeros(1, "float32")
    with ricci.device("cpu"):
        kernel[3, 1](x)
    answers.put(x.tolist())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_works_in_a_forked_child(reference):
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    child = context.Process(target=_increment_in_child, args=(from_ptx(INCREMENT), answers))
    child.start()
    assert answers.get(timeout=30) == [3]
    child.join()


def test_a_foreign_function_handle_is_refused(reference):
    with pytest.raises(ricci.CudaError, match="not a handle of the reference device"):
        ricci.Kernel.from_handle(0x1234, "")
