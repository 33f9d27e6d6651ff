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
from ricci.tools.doctor import frameworks, workloads
from ricci.tools.doctor.report import Check, DeviceInfo, DriverInfo, Report

_WORKLOADS = {"vector add": workloads.vector_add, "launch cost": workloads.launch_cost, "replay": workloads.replay_cost}


def examine() -> Report:
    report = Report(__version__, platform.python_version())
    try:
        setting, driver = settings.device(), cuda_driver()
        if driver is None or setting.startswith("cpu"):
            _examine_reference(report, setting, has_driver=driver is not None)
        if driver is None:
            return report
        report.driver = DriverInfo(driver.path, dotted(driver.version))
        driver.start()
        gpus = find_devices()
    except RicciError as error:
        report.checks.append(Check("driver", "failed", f"{error}{_visibility()}"))
        return report
    report.checks.append(Check("driver", "ok", f"it starts, and supports CUDA {dotted(driver.version)}"))
    for gpu in gpus:
        _examine_gpu(gpu, report)
    report.checks += frameworks.check(driver.version)
    return report


def _examine_reference(report: Report, setting: str, has_driver: bool) -> None:
    if has_driver:
        report.checks.append(Check("device", "note", "RICCI_DEVICE is cpu, so kernels run on the reference device."))
    else:
        outcome = "Until then, kernels run on the reference device, which is the CPU."
        if setting == "cuda":
            outcome = "RICCI_DEVICE is cuda, so until then every launch is an error."
        report.checks.append(Check("driver", "note", f"{libcuda.missing_driver()} {outcome}"))
    try:
        with find_device("cpu"):
            check = workloads.reference_vector_add()
    except RicciError as error:
        check = Check("vector add", "failed", str(error))
    check.device = "cpu"
    report.checks.append(check)


def _examine_gpu(gpu: Device, report: Report) -> None:
    info = DeviceInfo(gpu.index, gpu.name, gpu.target, gpu.sm_count, gpu.total_memory, [])
    report.devices.append(info)
    step = "PTX compiler"
    try:
        info.ptx_versions = [dotted(version) for version in gpu.ptx_versions()]
        if not info.ptx_versions:
            raise PtxError(f"it accepts no PTX for {gpu.target}. Reinstall the driver.")
        for step, workload in _WORKLOADS.items():  # noqa: B007
            with gpu:
                check = workload()
            check.device = gpu.index
            report.checks.append(check)
    except RicciError as error:
        report.checks.append(Check(step, "failed", str(error), gpu.index))


def _visibility() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if visible is None else f" CUDA_VISIBLE_DEVICES is {visible!r}."
