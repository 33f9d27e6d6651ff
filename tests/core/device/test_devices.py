import pickle
import shutil
from pathlib import Path

import pytest
from support.echo import echo_ptx
from support.foreign import DLPackArray, ExchangeArray, InterfaceArray
from support.standin import run_python, run_script
from support.threads import in_another_thread

import ricci


def on(index):
    with ricci.device(index):
        return ricci.zeros(4, "float32")


def launch(*args, **options):
    ricci.load(echo_ptx(["u64"] * len(args)))["echo"].configure(1, 1, **options)(*args)


def test_a_kernel_follows_its_arrays_from_one_device_to_another(standin):
    launcher = ricci.load(echo_ptx(["u64"]))["echo"][1, 1]
    for array in (on(0), on(0), on(1), ExchangeArray(on(0)), ExchangeArray(on(1)), on(0), None):
        launcher(array)
    with ricci.device(1):
        launcher(None)
    launcher(None)
    standin.context = 2
    launcher(None)
    assert [each["device"] for each in standin.log("launch")] == [0, 0, 1, 0, 1, 0, 0, 1, 0, 1]


def test_importing_starts_nothing():
    script = (
        "import sys, ricci\n"
        "print({'numpy', 'torch', 'ml_dtypes', 'cupy', 'jax'} & set(sys.modules))\n"
        "print('libcuda' in open('/proc/self/maps').read())"
    )
    assert run_script(script) == "set()\nFalse\n"


def test_an_unbuilt_checkout_says_how_to_build(tmp_path):
    shutil.copytree(Path(ricci.__file__).parent, tmp_path / "ricci", ignore=shutil.ignore_patterns("*.so"))
    result = run_python("-S", "-c", "import ricci", cwd=tmp_path)
    assert f"pip install -e {tmp_path}" in result.stderr


def test_a_device_describes_itself(any_device):
    major, minor = any_device.compute_capability
    assert any_device.target == f"sm_{major}{minor}"
    assert any_device.attribute("warp_size") == any_device.attribute("CU_DEVICE_ATTRIBUTE_WARP_SIZE") == 32
    assert any_device.attribute("multiprocessor_count") == any_device.sm_count > 0
    free, total = any_device.memory_info()
    assert 0 < free <= total == any_device.total_memory
    assert any_device.name in repr(any_device)
    assert pickle.loads(pickle.dumps(any_device)) is any_device is ricci.device()
    with pytest.raises(ricci.ArgumentError, match="Did you mean 'warp_size'"):
        any_device.attribute("warpsize")


def test_ptx_versions_are_probed(standin):
    assert ricci.device().ptx_versions() == [(7, 8), *((8, minor) for minor in range(9)), (9, 0)]


@pytest.mark.parametrize("which", [2, -1, 2**70, "cuda", 1.0, True])
def test_other_devices_are_refused(standin, which):
    with pytest.raises(ricci.ArgumentError, match="no GPU|takes None"):
        ricci.device(which)


def test_the_current_device_rule(standin):
    first, second = ricci.devices()
    assert ricci.device() is first
    standin.context = 2
    assert ricci.device() is second
    with first:
        with second:
            assert ricci.device() is second
        assert ricci.device() is first
        seen = []
    with second:
        in_another_thread(lambda: seen.append(ricci.device()))
    assert seen == [first]


@pytest.mark.parametrize("wrap", [lambda array: array, DLPackArray, ExchangeArray, InterfaceArray])
@pytest.mark.parametrize("context", [0, 1, 2])
def test_a_launch_runs_on_its_arrays_device_and_restores_the_context(standin, wrap, context):
    array = wrap(on(1))
    standin.context = context
    launch(array)
    assert [each["device"] for each in standin.log("launch")] == [1]
    assert standin.context == context


def test_arrays_on_two_devices_are_refused(standin):
    with pytest.raises(ricci.ArgumentError, match=r"argument 3 .* is on GPU 1 .* but echo, argument 1 .* is on GPU 0"):
        launch(on(0), None, on(1))
    assert not standin.log("launch")


def test_pinned_memory_goes_with_any_device(standin):
    launch(ricci.pinned(4, "float32"), on(1))
    assert [each["device"] for each in standin.log("launch")] == [1]


def test_a_stream_must_be_on_the_arrays_device(standin):
    with ricci.device(1):
        stream = ricci.Stream()
    with pytest.raises(ricci.ArgumentError, match="stream is on GPU 1"):
        launch(on(0), stream=stream)
    launch(stream=stream)
    with stream:
        launch(on(0))
    assert [(each["device"], each["stream"]) for each in standin.log("launch")] == [
        (1, stream.handle),
        (0, 0),
    ]


def test_arrays_copy_between_devices(standin):
    copy = ricci.array(on(1).fill(3))
    assert (copy.device.index, copy.numpy().tolist()) == (0, [3] * 4)


def test_a_cuda_12_0_driver_launches():
    script = (
        "import ricci; x = ricci.array([1.0, 2.0]); x = ricci.array(x.numpy().astype('f4'))\n"
        "ricci.templates.vector_add().over(2)(x, x, x, 2); print(x.numpy())"
    )
    assert run_script(script, STANDIN_VERSION=12000) == "[2. 4.]\n"


def test_a_driver_without_gpus_is_an_error():
    result = run_python("-c", "import ricci; print(ricci.devices()); ricci.device()", STANDIN_GPUS=0)
    assert result.stdout == "[]\n"
    assert "CudaError" in result.stderr
    assert "sees no GPU" in result.stderr


def test_a_wrong_setting_is_refused():
    assert "Set it to cpu or cuda" in run_python("-c", "import ricci; ricci.device()", RICCI_DEVICE="gpu").stderr


def test_pinned_memory_does_not_select_a_device(standin):
    kernel, pinned = ricci.load(echo_ptx(["u64"]))["echo"], ricci.pinned(4, "float32")
    for index in (0, 0, 1):
        with ricci.device(index):
            kernel[1, 1](pinned)
    assert [each["device"] for each in standin.log("launch")] == [0, 0, 1]


def test_work_without_arrays_follows_a_with_blocks_stream_to_its_device(standin):
    with ricci.device(1):
        stream = ricci.Stream()
    with stream:
        launch()
        assert "GPU 1" in repr(ricci.Event().record())
        with ricci.device(0):
            launch()
    assert [(each["device"], each["stream"]) for each in standin.log("launch")] == [(1, stream.handle), (0, 0)]
