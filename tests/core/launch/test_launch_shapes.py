"""What reaches the stand-in driver for each way of configuring a launch, and what is refused first."""

import signal
import threading

import numpy as np
import pytest
from support.echo import echo_ptx
from support.standin import run_script

import ricci


def kernel_with(directives="", types=()):
    return ricci.load(echo_ptx(types, directives=directives))["echo"]


def launched(standin, launcher):
    launcher()
    (launch,) = standin.log("launch")
    return launch


@pytest.mark.parametrize(
    ("shape", "grid", "block"),
    [
        ((4, 256), [4, 1, 1], [256, 1, 1]),
        (((2, 3), (4, 5, 6)), [2, 3, 1], [4, 5, 6]),
        (([2**31 - 1, 65535, 65535], [1024]), [2**31 - 1, 65535, 65535], [1024, 1, 1]),
        ((np.int64(3), (np.uint8(2),)), [3, 1, 1], [2, 1, 1]),
    ],
)
def test_grid_and_block_reach_the_driver(standin, shape, grid, block):
    launch = launched(standin, kernel_with()[shape])
    assert (launch["grid"], launch["block"], launch["shared"], launch["attributes"]) == (grid, block, 0, {})


def test_a_fixed_block_may_be_left_out(standin):
    kernel = kernel_with(".reqntid 32, 4")
    launches = [launched(standin, each) for each in (kernel[5], kernel[(5, 6),], kernel[5, (32, 4)], kernel.over(129))]
    assert [launch["grid"] for launch in launches] == [[5, 1, 1], [5, 6, 1], [5, 1, 1], [2, 1, 1]]
    assert all(launch["block"] == [32, 4, 1] for launch in launches)
    assert kernel.attributes.max_threads == kernel.attributes["max_threads"] == 128


@pytest.mark.parametrize(("n", "block", "blocks"), [(1, None, 1), (256, None, 1), (257, None, 2), (2**33, 1024, 2**23)])
def test_over_covers_n_threads(standin, n, block, blocks):
    launch = launched(standin, kernel_with().over(n, block))
    assert (launch["grid"][0], launch["block"][0]) == (blocks, block or 256)


def test_an_empty_grid_checks_arguments_and_launches_nothing(standin):
    kernel = kernel_with(types=["u32"])
    for launcher in (kernel[0, 32], kernel[(4, 0), 32], kernel.over(0)):
        launcher(1)
        with pytest.raises(ricci.ArgumentError):
            launcher(1.5)
    assert not standin.log("launch")


@pytest.mark.parametrize(
    ("directives", "configure", "message"),
    [
        ("", lambda k: k[-1, 1], "grid x is -1"),
        ("", lambda k: k[2**31, 1], "grid x is 2,147,483,648"),
        ("", lambda k: k[10**30, 1], "grid x"),
        ("", lambda k: k[(1, 65536), 1], "grid y is 65,536.*long axis in x"),
        ("", lambda k: k[1000 / 256, 1], "got the float 3.9.*kernel.over"),
        ("", lambda k: k[(1, 1, 1, 1), 1], "1 to 3 integers; got 4"),
        ("", lambda k: k[(), 1], "got 0"),
        ("", lambda k: k[np.ones(2, int), 1], "ndarray"),
        ("", lambda k: k[1, 0], "block x is 0"),
        ("", lambda k: k[1, (1, 1, 65)], "block z is 65"),
        ("", lambda k: k[1, (64, 32)], "2,048 threads"),
        ("", lambda k: k[4], "does not fix its block"),
        ("", lambda k: k[1, 1, 0], r"got 3 entries.*configure\(\)"),
        ("", lambda k: k(), "needs a launch shape"),
        ("", lambda k: k.over(-1), "n must be an integer from 0"),
        ("", lambda k: k.over(2**40), "n must be an integer from 0"),
        ("", lambda k: k.configure(1, 1, shared=-1), "shared must be"),
        ("", lambda k: k.configure(1, 1, shared=232449)(), "leaves a block 232,448"),
        ("", lambda k: k.configure(3, 1, cluster=2), "not a multiple of the cluster"),
        ("", lambda k: k.configure(32, 1, cluster=32)(), "at most 16"),
        ("", lambda k: k.configure(9, 1024, cooperative=True)(), r"9 blocks.*holds 8 \(2 on each of 4 SMs\)"),
        ("", lambda k: k.configure(1, 1, pdl="no"), "True or False"),
        ("", lambda k: k.configure(1, 1, stream="0"), "Expected a ricci.Stream"),
        ("", lambda k: k[1, 1].repeat(-1), "the count"),
        (".reqntid 128", lambda k: k[4, 256], r"requires the block \(128, 1, 1\)"),
        (".maxntid 64, 2, 1", lambda k: k[4, 256], "__launch_bounds__.* is 128"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_shapes_are_refused(standin, directives, configure, message):
    kernel = kernel_with(directives)
    launched(standin, kernel[1, 128])
    with pytest.raises(ricci.ArgumentError, match=message):
        configure(kernel)
    assert not standin.log("launch")


def test_registers_limit_the_block(standin):
    standin.set(max_threads=512)
    with pytest.raises(ricci.ArgumentError, match="40 registers each.*at most 512"):
        kernel_with()[1, 1024]()


def test_shared_memory_is_opted_into_once_it_is_needed(standin):
    standin.set(static_shared=1024)
    kernel = kernel_with()
    for shared, opt_ins in ((48128, []), (48129, [(8, 232448 - 1024)]), (200 << 10, [])):
        kernel.configure(1, 1, shared=shared)()
        *settings, launch = standin.log("set attribute", "launch")
        assert [(each["attribute"], each["value"]) for each in settings] == opt_ins
        assert launch["shared"] == shared


def test_options_become_launch_attributes(standin):
    launch = launched(
        standin, kernel_with().configure((2, 2), 1, cluster=(2, 1), cooperative=True, pdl=True, stream=77)
    )
    assert launch["attributes"] == {"4": [2, 1, 1], "2": [1, 0, 0], "6": [1, 0, 0]}
    assert launch["stream"] == 77


def test_large_clusters_are_opted_into(standin):
    kernel_with().configure(16, 1, cluster=16)()
    assert [(each["attribute"], each["value"]) for each in standin.log("set attribute")] == [(14, 1)]


def test_a_cluster_that_fitted_is_checked_again_with_more_shared_memory(standin):
    kernel = kernel_with()
    kernel.configure(16, 1, cluster=16)()
    with pytest.raises(ricci.ArgumentError, match="at most 8 of this kernel's"):
        kernel.configure(16, 1, cluster=16, shared=200 << 10)()


def test_a_required_cluster_is_checked(standin):
    standin.set(required_cluster=2)
    kernel = kernel_with()
    assert launched(standin, kernel[4, 1])["attributes"] == {}
    with pytest.raises(ricci.ArgumentError, match="not a multiple of the cluster"):
        kernel[3, 1]()
    with pytest.raises(ricci.ArgumentError, match=r"requires the cluster \(2, 1, 1\)"):
        kernel.configure(4, 1, cluster=4)()


def test_hopper_options_are_refused_on_older_gpus():
    script = f"""
import ricci
kernel = ricci.load({echo_ptx([])!r})["echo"]
for options in ({{"cluster": 2}}, {{"pdl": True}}):
    try: kernel.configure(2, 1, **options)()
    except ricci.ArgumentError as error: print(error)
"""
    assert run_script(script, STANDIN_CAPABILITY=80).count("sm_90, but GPU 0 (Stand-in) is sm_80") == 2


def test_occupancy_comes_from_the_driver(standin):
    kernel = kernel_with()
    assert (kernel.occupancy(256), kernel.occupancy((16, 16), shared=100 << 10)) == (8, 2)


def test_repeat_launches_count_times(standin):
    standin.expect([4])
    launcher = kernel_with(types=["u32"])[1, 1]
    for count in (0, 1, 16, 100):
        launcher.repeat(count, 9)
        assert [launch["parameters"] for launch in standin.log("launch")] == [["09000000"]] * count


def test_ctrl_c_interrupts_repeat(standin):
    launcher = kernel_with()[1, 1]
    timer = threading.Timer(0.01, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        launcher.repeat(2**62)
    timer.join()


def test_a_failed_launch_names_the_kernel_and_the_next_works(standin):
    launcher = kernel_with()[1, 1]
    standin.fail("cuLaunchKernel", 700)
    with pytest.raises(ricci.CudaError, match="Launching echo failed.*earlier kernel.*restart.*RICCI_SYNC=1") as caught:
        launcher()
    assert (caught.value.code, caught.value.name) == (700, "STANDIN_ERROR_700")
    standin.fail("", 0)
    assert launched(standin, launcher)


def test_a_kernel_is_not_iterable(standin):
    with pytest.raises(TypeError, match="not iterable"):
        list(kernel_with(".reqntid 1"))


@pytest.mark.parametrize(
    ("size", "options", "grid", "block"),
    [
        ((100, 9), {}, (4, 2, 1), (32, 8, 1)),
        ([33, 5, 3], {}, (2, 2, 2), (32, 4, 2)),
        ((300,), {}, (2, 1, 1), (256, 1, 1)),
        ((100, 9), {"block": 64}, (2, 9, 1), (64, 1, 1)),
        ((100, 0), {"block": (16, 16)}, (7, 0, 1), (16, 16, 1)),
        (1000, {"block": (16, 16), "cluster": 3}, (6, 1, 1), (16, 16, 1)),
        ((100, 9), {"cluster": (1, 4)}, (4, 4, 1), (32, 8, 1)),
    ],
)
def test_over_covers_each_axis(size, options, grid, block):
    launcher = ricci.load(echo_ptx([]))["echo"].over(size, **options)
    assert (launcher.grid, launcher.block) == (grid, block)


def test_over_takes_the_options_and_refuses_wrong_sizes(standin):
    kernel, stream = ricci.load(echo_ptx([], directives=".maxntid 128"))["echo"], ricci.Stream()
    kernel.over((64, 64), shared=512, stream=stream)()
    sent = standin.log("launch")[0]
    assert [sent[key] for key in ("grid", "block", "shared", "stream")] == [[2, 16, 1], [32, 4, 1], 512, stream.handle]
    for size, message in (((), "1 to 3"), ((1, 2.5), "n along y"), ((1, 10**6), "n along y .* 262,140"), ((-1,), "x")):
        with pytest.raises(ricci.ArgumentError, match=message):
            kernel.over(size)
