"""The doctor's advice on each kind of machine. The kind is played, since the suite runs on one."""

import platform
import sys

import pytest

import ricci
from ricci._base import host, libcuda, remedies
from ricci.runtime.compiler import nvrtc
from ricci.tools.doctor import optional_parts


@pytest.fixture
def play(monkeypatch):
    def become(system, is_container=False):
        monkeypatch.setattr(host, "system", lambda: system)
        monkeypatch.setattr(host, "is_container", lambda: is_container)

    return become


@pytest.mark.parametrize(
    ("name", "release", "system"),
    [
        ("linux", "6.8.0-45-generic", "Linux"),
        ("linux", "5.15.153.1-microsoft-standard-WSL2", "WSL"),
        ("linux", "4.4.0-19041-Microsoft", "WSL"),
        ("win32", "11", "Windows"),
        ("darwin", "24.1.0", "macOS"),
    ],
)
def test_each_system_is_recognized(monkeypatch, name, release, system):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", name)
        patch.setattr(platform, "release", lambda: release)
        found = host.system()
    assert found == system


@pytest.mark.parametrize(
    ("machine", "advice"),
    [
        (("Linux",), "Install NVIDIA's driver"),
        (("Windows",), "Install NVIDIA's driver"),
        (("WSL",), "install NVIDIA's driver in Windows"),
        (("macOS",), "use Linux or Windows"),
        (("Linux", True), "--gpus all"),
        (("WSL", True), "--gpus all"),
    ],
)
def test_a_missing_driver_has_the_machines_remedy(play, machine, advice):
    play(*machine)
    assert advice in str(libcuda.missing_driver())


@pytest.mark.parametrize(
    ("system", "advice"), [("Linux", "modprobe"), ("WSL", "wsl --shutdown"), ("Windows", "reinstall the driver")]
)
def test_a_driver_that_does_not_start_has_the_machines_remedy(play, system, advice):
    play(system)
    assert advice in remedies.startup_remedy(999, forked=False)


@pytest.mark.parametrize(
    ("driver", "extras"),
    [(None, "nvrtc nvcc nvjitlink cupti"), ((12, 4), "nvrtc-cu12 nvcc nvjitlink cupti-cu12")],
)
def test_each_missing_part_names_its_extra(play, monkeypatch, driver, extras):
    def fail():
        raise ricci.CompileError("missing")

    play("Linux")
    monkeypatch.setattr(optional_parts, "_PARTS", [each._replace(load=fail) for each in optional_parts._PARTS])
    for check, extra in zip(optional_parts.check(driver), extras.split(), strict=True):
        assert check.status == "note"
        assert f"[{extra}]" in check.detail


def test_macos_is_offered_no_extra(play):
    play("macOS")
    assert ["pip" in each.detail for each in optional_parts.check(None)] == [False]
    with pytest.raises(ricci.CompileError, match="NVIDIA has no CUDA for macOS"):
        nvrtc.load.__wrapped__()
