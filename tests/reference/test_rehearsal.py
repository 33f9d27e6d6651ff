"""Under `ricci.sanitize`, a GPU's launches and the language's calls are checked before they run."""

import sys

import numpy as np
import pytest
from support.kernels import from_ptx

import ricci
from ricci.reference.run import launch as running

GATHER = """mad.wide.u32 %d1, %r0, 4, %d0; ld.global.u32 %r1, [%d1]; mad.wide.u32 %d2, %r1, 4, %d0;
    st.global.u32 [%d2+128], %r0;"""


@pytest.fixture
def gpu(any_device):
    if any_device.is_reference:
        pytest.skip("needs a GPU or the stand-in")
    return any_device


def indices(*first):
    return ricci.array(np.array([*first, *range(len(first), 32), *[0] * 32], "int32"))


def launch_in_batch(launcher, x):
    batch = ricci.Batch()
    batch.add(launcher, x)
    batch.submit()


@pytest.mark.parametrize("launch", [lambda launcher, x: launcher(x), launch_in_batch])
def test_a_hazard_that_depends_on_the_gpus_data_is_found(gpu, launch):
    kernel, distinct, repeated = from_ptx(GATHER), indices(1, 0), indices(1, 1)
    kernel[1, 32](distinct)  # so that the next launch could take the fast path
    with ricci.sanitize() as run:
        launch(kernel[1, 32], distinct)
        with pytest.raises(ricci.HazardError, match="race in global memory, 132 bytes into argument 1"):
            launch(kernel[1, 32], repeated)
    assert run.last_write(distinct, 33).thread == (0, 0, 0)
    assert not repeated.numpy()[32:].any()


def test_the_launch_then_runs_once_on_the_gpu(standin):
    with ricci.device(0):
        kernel, x = from_ptx(GATHER), indices()
    standin.log()
    with ricci.sanitize():
        kernel[1, 32](x)
    assert len(standin.log("launch")) == 1
    assert not x.numpy()[32:].any()  # the stand-in runs no kernels, and the check wrote only to a copy


def test_a_check_prints_nothing_and_leaves_stdout_to_other_threads(standin, capfd, monkeypatch):
    before = ".extern .func (.param .b32 n) vprintf(.param .b64 f, .param .b64 a); .global .b8 f[] = {33, 0};"
    with ricci.device(0):
        kernel, x = from_ptx("mov.u64 %d1, f; call (%r1), vprintf, (%d1, %d0); ld.u32 %r1, [%d0];", before), indices()
    seen = set()
    monkeypatch.setattr(running, "watch", lambda *_: seen.add(sys.stdout))
    with ricci.sanitize():
        kernel[1, 1](x)
    assert (seen, capfd.readouterr().out) == ({sys.stdout}, "")


def test_an_overrun_is_a_hazard_but_a_raw_address_cannot_be_checked(gpu):
    x = indices(40)
    pointer, follow = ricci.array(np.array([x.ptr], "uint64")), from_ptx("ld.global.u64 %d1, [%d0]; st.u32 [%d1], 1;")
    kernel = from_ptx(GATHER)
    with ricci.sanitize():
        with pytest.raises(ricci.HazardError, match="past the end of argument 1"):
            kernel[1, 32](x)
        with pytest.warns(RuntimeWarning, match="unchecked. It follows a raw address"):
            follow[1, 1](pointer)
    gpu.synchronize()


def test_variables_and_tensor_maps_reach_the_check(gpu):
    module = ricci.load(""".version 8.0
        .target sm_90
        .address_size 64
        .global .u32 waits;
        .entry k(.param .align 64 .b8 map[128]) {
            .shared .align 128 .b8 tile[64]; .shared .b64 full; .reg .b64 d; .reg .b32 r; .reg .pred p;
            cvta.param.u64 d, map; mbarrier.init.shared.b64 [full], 1;
            mbarrier.arrive.expect_tx.shared.b64 _, [full], 64;
            cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [d, {0}], [full];
            ld.global.u32 r, [waits]; setp.eq.u32 p, r, 0; @p bra READ;
            WAIT: mbarrier.try_wait.parity.shared.b64 p, [full], 0; @!p bra WAIT;
            READ: ld.shared.u32 r, [tile];
        }""")
    tensor_map, waits = ricci.TensorMap(indices(), (16,)), module.symbol("waits", "uint32")
    waits.fill(0)
    with ricci.sanitize():
        with pytest.raises(ricci.HazardError, match="race in shared memory"):
            module["k"][1, 1](tensor_map)
        waits.fill(1)
        module["k"][1, 1](tensor_map)
    gpu.synchronize()
