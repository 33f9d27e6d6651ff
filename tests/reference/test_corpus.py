import pytest
from support import corpus, toolkit
from support.compiling import require_nvrtc
from support.standin import ROOT

import ricci

every_case = pytest.mark.parametrize("case", corpus.CASES.values(), ids=corpus.CASES)


def ptx_of(case, device):
    ptx = (corpus.DIRECTORY / case["ptx"]).read_text()
    if device.compute_capability < (9, 0) or ("sm_90a" in ptx and device.target != "sm_90"):
        pytest.skip("recorded for Hopper")
    return ptx


@every_case
def test_ptx_gives_the_recorded_answer(device, case):
    module = ricci.load(ptx_of(case, device))
    corpus.check(case, module)


@pytest.mark.gpu
@every_case
def test_a_cubin_gives_the_recorded_answer(case):
    ptx = ptx_of(case, ricci.device())
    target = "sm_90a" if "sm_90a" in ptx else ricci.device().target
    corpus.check(case, ricci.load(toolkit.ptxas(ptx, target)))


@pytest.mark.gpu
@every_case
def test_torch_tensors_give_the_recorded_answer(torch, case):
    module = ricci.load(ptx_of(case, ricci.device()))
    corpus.check(case, module, lambda array: torch.from_numpy(array).cuda(), lambda tensor: tensor.cpu().numpy())


def test_the_example_gemm_gives_the_recorded_answer_when_compiled_afresh(device):
    require_nvrtc()
    case = corpus.CASES["hopper_gemm"]
    ptx_of(case, device)
    corpus.check(case, ricci.compile(ROOT / "examples/hopper_gemm.cu", arch="sm_90a"))
