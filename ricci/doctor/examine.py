"""Runs the doctor's checks in order, stopping where a failure makes the rest pointless."""

from __future__ import annotations

import os
import platform

import ricci
from ricci import _libcuda
from ricci._device import cuda_driver
from ricci.doctor import exercises, frameworks
from ricci.doctor.findings import Check, DeviceFacts, DriverFacts, Findings
from ricci.ptx.isa import dotted


def examine() -> Findings:
    findings = Findings(ricci.__version__, platform.python_version())
    try:
        driver = cuda_driver()
        if driver is None:
            findings.checks.append(Check("driver", "note", str(_libcuda.missing_driver())))
            return findings
        findings.driver = DriverFacts(driver.path, dotted(driver.version))
        driver.start()
        gpus = ricci.devices()
    except ricci.RicciError as error:
        findings.checks.append(Check("driver", "failed", f"{error}{_visibility()}"))
        return findings
    findings.checks.append(Check("driver", "ok", f"it starts, and supports CUDA {dotted(driver.version)}"))
    for gpu in gpus:
        _examine_gpu(gpu, findings)
    findings.checks += frameworks.check(driver.version)
    return findings


def _examine_gpu(gpu: ricci.Device, findings: Findings) -> None:
    facts = DeviceFacts(gpu.index, gpu.name, gpu.target, gpu.sm_count, gpu.total_memory, [])
    findings.devices.append(facts)
    step = "PTX compiler"
    try:
        facts.ptx_versions = [dotted(version) for version in gpu.ptx_versions()]
        if not facts.ptx_versions:
            raise ricci.PtxError(f"it accepts no PTX for {gpu.target}. Reinstall the driver.")
        for step, exercise in (("vector add", exercises.vector_add), ("launch cost", exercises.launch_cost)):  # noqa: B007
            with gpu:
                check = exercise()
            check.device = gpu.index
            findings.checks.append(check)
    except ricci.RicciError as error:
        findings.checks.append(Check(step, "failed", str(error), gpu.index))


def _visibility() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if visible is None else f" CUDA_VISIBLE_DEVICES is {visible!r}."
