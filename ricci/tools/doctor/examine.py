"""Runs the doctor's checks in order, stopping where a failure makes the rest pointless."""

from __future__ import annotations

import os
import platform

from ricci._base import libcuda, settings
from ricci._core.device.device import Device, cuda_driver
from ricci._core.device.device import device as find_device
from ricci._core.device.device import devices as find_devices
from ricci._version import __version__
from ricci.errors import PtxError, RicciError
from ricci.ptx.isa import dotted
from ricci.tools.doctor import exercises, frameworks
from ricci.tools.doctor.findings import Check, DeviceFacts, DriverFacts, Findings

_EXERCISES = {"vector add": exercises.vector_add, "launch cost": exercises.launch_cost, "replay": exercises.replay_cost}


def examine() -> Findings:
    findings = Findings(__version__, platform.python_version())
    try:
        setting, driver = settings.device(), cuda_driver()
        if driver is None or setting == "cpu":
            _examine_reference(findings, setting, has_driver=driver is not None)
        if driver is None:
            return findings
        findings.driver = DriverFacts(driver.path, dotted(driver.version))
        driver.start()
        gpus = find_devices()
    except RicciError as error:
        findings.checks.append(Check("driver", "failed", f"{error}{_visibility()}"))
        return findings
    findings.checks.append(Check("driver", "ok", f"it starts, and supports CUDA {dotted(driver.version)}"))
    for gpu in gpus:
        _examine_gpu(gpu, findings)
    findings.checks += frameworks.check(driver.version)
    return findings


def _examine_reference(findings: Findings, setting: str, has_driver: bool) -> None:
    if has_driver:
        findings.checks.append(Check("device", "note", "RICCI_DEVICE is cpu, so kernels run on the reference device."))
    else:
        outcome = "Until then, kernels run on the reference device, which is the CPU."
        if setting == "cuda":
            outcome = "RICCI_DEVICE is cuda, so until then every launch is an error."
        findings.checks.append(Check("driver", "note", f"{libcuda.missing_driver()} {outcome}"))
    try:
        with find_device("cpu"):
            check = exercises.reference_vector_add()
    except RicciError as error:
        check = Check("vector add", "failed", str(error))
    check.device = "cpu"
    findings.checks.append(check)


def _examine_gpu(gpu: Device, findings: Findings) -> None:
    facts = DeviceFacts(gpu.index, gpu.name, gpu.target, gpu.sm_count, gpu.total_memory, [])
    findings.devices.append(facts)
    step = "PTX compiler"
    try:
        facts.ptx_versions = [dotted(version) for version in gpu.ptx_versions()]
        if not facts.ptx_versions:
            raise PtxError(f"it accepts no PTX for {gpu.target}. Reinstall the driver.")
        for step, exercise in _EXERCISES.items():  # noqa: B007
            with gpu:
                check = exercise()
            check.device = gpu.index
            findings.checks.append(check)
    except RicciError as error:
        findings.checks.append(Check(step, "failed", str(error), gpu.index))


def _visibility() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if visible is None else f" CUDA_VISIBLE_DEVICES is {visible!r}."
