import json

import pytest
from support import corpus, toolkit
from support.standin import build, run_python

import ricci


def command(*arguments, **options):
    return run_python("-m", "ricci", *arguments, **options)


def doctor(**options):
    result = command("doctor", "--json", **options)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return report


def failures(report):
    return " ".join(check["detail"] for check in report["checks"] if not check["ok"])


def test_version():
    assert command("--version").stdout == f"ricci {ricci.__version__}\n"


def test_a_healthy_machine():
    report = doctor(STANDIN_VERSION=12020)
    assert report["ok"]
    assert report["driver"] == {"path": str(build()), "cuda_version": "12.2"}
    assert [(each["index"], each["target"], each["sm_count"]) for each in report["devices"]] == [
        (0, "sm_90", 4),
        (1, "sm_90", 4),
    ]
    assert report["devices"][0]["ptx_versions"] == ["7.8", "8.0", "8.1", "8.2"]
    ran = [(check["name"], check["device"]) for check in report["checks"] if check["figures"]]
    assert ran == [
        ("vector add", 0),
        ("launch cost", 0),
        ("replay", 0),
        ("vector add", 1),
        ("launch cost", 1),
        ("replay", 1),
    ]


def test_the_text_report():
    text = command("doctor", STANDIN_GPUS=1).stdout
    for expected in (
        "CUDA 13.0",
        "GPU 0: Stand-in, sm_90, 4 SMs, 4.0 GiB",
        "8.8 9.0",
        "16,777,216 sums",
        "GB/s",
    ):
        assert expected in text


@pytest.mark.gpu
def test_this_machine_is_healthy():
    report = doctor(library=None)
    assert report["ok"], report
    assert [each["name"] for each in report["devices"]] == [each.name for each in ricci.devices()]


@pytest.mark.gpu
def test_hidden_gpus_are_diagnosed():
    assert "CUDA_VISIBLE_DEVICES is ''" in failures(doctor(library=None, CUDA_VISIBLE_DEVICES=""))


def test_no_driver_is_not_a_failure(standin):
    report = doctor(library=None)
    assert (report["ok"], report["driver"], report["devices"]) == (True, None, [])
    assert "No NVIDIA driver" in report["checks"][0]["detail"]
    assert {"NVRTC", "nvcc", "nvJitLink", "CUPTI"} <= {check["name"] for check in report["checks"]}
    assert report["platform"].startswith(("Linux", "WSL"))


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        ({"STANDIN_STUB": 1}, "stubs directory"),
        ({"STANDIN_INIT_ERROR": 34}, "stubs directory"),
        ({"STANDIN_GPUS": 0, "CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES is ''"),
        ({"STANDIN_INIT_ERROR": 803}, "Reboot"),
        ({"STANDIN_INIT_ERROR": 804}, "compat directory"),
        ({"STANDIN_INIT_ERROR": 802}, "fabricmanager"),
        ({"STANDIN_INIT_ERROR": 999}, "nvidia_uvm"),
        ({"STANDIN_INIT_ERROR": 3}, "spawn"),
        ({"STANDIN_CONTEXT_ERROR": 46}, "compute mode"),
        ({"STANDIN_CONTEXT_ERROR": 999}, "prohibited compute mode"),
        ({"STANDIN_WRONG_SUMS": 1, "STANDIN_GPUS": 1}, "1 of 16,777,216 sums are wrong"),
        ({"library": "/missing/libcuda.so.1"}, "RICCI_LIBCUDA names"),
        ({"library": "libm.so.6"}, "not an NVIDIA driver"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_failure_has_its_own_remedy(fault, remedy):
    assert remedy in failures(doctor(**fault))


def test_a_driver_before_cuda_12():
    assert "only CUDA 11.8" in failures(doctor(library=build("-DANCIENT"), STANDIN_VERSION=11080))


def test_frameworks_too_new_for_the_driver(tmp_path):
    for name in ("torch", "cupy_cuda13x", "jax_cuda12_plugin"):
        (tmp_path / f"{name}-9.dist-info").mkdir()
        (tmp_path / f"{name}-9.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 9\n")
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text("cuda: Optional[str] = '12.8'\n")
    report = doctor(PYTHONPATH=tmp_path, STANDIN_VERSION=12020, STANDIN_GPUS=1)
    checks = {check["name"]: (check["status"], check["detail"]) for check in report["checks"]}
    assert checks["JAX 9"] == ("ok", "built for CUDA 12")
    assert checks["PyTorch 9"][0] == checks["CuPy 9"][0] == "warning"
    assert "CUDA 12.8" in checks["PyTorch 9"][1]
    assert "release 580" in checks["CuPy 9"][1]


def test_inspect_lists_entries_and_says_whether_they_run():
    text = command("inspect", corpus.DIRECTORY / "nvcc.ptx").stdout
    for expected in (
        "ISA version: 9.0",
        "Target: sm_90",
        "saxpy(f32, .u64, .u64, .u32)",
        "bytes[24]",
        "GPU 1 (Stand-in): yes",
    ):
        assert expected in text


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"STANDIN_VERSION": 12020}, "accepts up to 8.2"),
        ({"STANDIN_CAPABILITY": 80}, "is sm_80"),
        ({"STANDIN_GPUS": 0}, "sees no GPU"),
    ],
)
def test_inspect_says_why_a_file_does_not_run(machine, reason):
    text = command("inspect", corpus.DIRECTORY / "t_softmax.ptx", **machine).stdout
    assert "requires the block (128, 1, 1)" in text
    assert ": no. " in text
    assert reason in text


def test_inspect_reads_a_cubin(tmp_path):
    (tmp_path / "add.cubin").write_bytes(toolkit.ptxas(ricci.templates.vector_add().ptx))
    assert "vector_add(8 bytes, 8 bytes, 8 bytes, 8 bytes)" in command("inspect", tmp_path / "add.cubin").stdout


def test_inspect_reports_a_bad_file_without_a_traceback():
    result = command("inspect", "missing.ptx")
    assert result.returncode == 1
    assert result.stderr.startswith("ricci: There is no file")
