"""Runs the doctor's checks in order, stopping where a failure makes the rest pointless."""

from __future__ import annotations

import os
import platform
import sys
import sysconfig

from ricci._base import host, libcuda, settings
from ricci._core.device.device import Device, cuda_driver
from ricci._core.device.device import device as find_device
from ricci._core.device.device import devices as find_devices
from ricci._version import __version__
from ricci.errors import PtxError, RicciError
from ricci.ptx.isa import Version, dotted
from ricci.tools.doctor import frameworks, optional_parts, workloads
from ricci.tools.doctor.report import Check, DeviceInfo, DriverInfo, Report

_WORKLOADS = {"vector add": workloads.vector_add, "launch cost": workloads.launch_cost, "replay": workloads.replay_cost}


def examine() -> Report:
    container = ", in a container" if host.is_container() else ""
    report = Report(__version__, platform.python_version(), f"{host.system()} {platform.machine()}{container}")
    driver = _examine_devices(report)
    report.checks += optional_parts.check(driver)
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        report.checks.append(_free_threading())
    return report


def _examine_devices(report: Report) -> Version | None:
    """Returns the driver's version, if it starts."""
    try:
        setting, driver = settings.device(), cuda_driver()
        if driver is None or setting.startswith("cpu"):
            _examine_reference(report, setting, has_driver=driver is not None)
        if driver is None:
            return None
        report.driver = DriverInfo(driver.path, dotted(driver.version))
        driver.start()
        gpus = find_devices()
    except RicciError as error:
        report.checks.append(Check("driver", "failed", f"{error}{_visibility()}"))
        return None
    report.checks.append(Check("driver", "ok", f"it starts, and supports CUDA {dotted(driver.version)}"))
    for gpu in gpus:
        _examine_gpu(gpu, report)
    report.checks += frameworks.check(driver.version)
    return driver.version


def _free_threading() -> Check:
    if vars(sys)["_is_gil_enabled"]():
        return Check("threads", "note", "the GIL is on, through PYTHON_GIL, -X gil or a package that needs it.")
    return Check("threads", "ok", "the GIL is off, so threads launch at the same time")


def _examine_reference(report: Report, setting: str, has_driver: bool) -> None:
    if has_driver:
        report.checks.append(Check("device", "note", "RICCI_DEVICE is cpu, so kernels run on the reference device."))
    else:
        outcome = "Without one, kernels run on the reference device, which is the CPU."
        if setting == "cuda":
            outcome = "RICCI_DEVICE is cuda, so without one every launch is an error."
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
