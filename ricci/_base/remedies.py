"""What each driver failure means and what to do about it, for errors and for the doctor."""

from __future__ import annotations

from ricci._base import host

STUB_LIBRARY = 34
NO_DEVICE = 100

# After one of these, every later call in the process fails too.
STICKY = frozenset({214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})

_AFTER_STICKY = (
    "An earlier kernel caused this, and the process must restart before it can use the GPU again. "
    "Run with RICCI_SYNC=1 to find the kernel, or on the reference device (RICCI_DEVICE=cpu) to find its line."
)
_AFTER_OWN_FAULT = (
    "The process must restart before it can use the GPU again. "
    "Run on the reference device (RICCI_DEVICE=cpu) to find the line."
)
_DURING_CAPTURE = "A stream is being captured in a graph, or its capture has failed. Do this outside the capture."
_AFTER_FORK = (
    "CUDA does not work in a process forked after it started. Start workers with multiprocessing.get_context('spawn')."
)
_BY_CODE = {
    2: "Memory is full. See in nvidia-smi what else uses the GPU, or pick another with CUDA_VISIBLE_DEVICES.",
    STUB_LIBRARY: (
        "This library is the CUDA toolkit's link-time stub, not the driver. "
        "Take the stubs directory out of LD_LIBRARY_PATH."
    ),
    46: (
        "The GPU is in exclusive or prohibited compute mode. Wait for the process that holds it, "
        "pick another with CUDA_VISIBLE_DEVICES, or ask an administrator to set the default mode."
    ),
    NO_DEVICE: (
        "The driver sees no GPU. Check that CUDA_VISIBLE_DEVICES is unset or names one, "
        "that nvidia-smi lists it, and that a container was started with --gpus."
    ),
    201: "This thread's CUDA context has been destroyed, as by cudaDeviceReset. Restart the process.",
    221: (
        "The driver's PTX compiler, libnvidia-ptxjitcompiler, is missing. "
        "Reinstall the driver, or mount that library in the container too."
    ),
    223: "Compiling PTX is switched off. Unset CUDA_DISABLE_PTX_JIT and CUDA_DISABLE_JIT, or load a cubin.",
    400: "A raw handle is stale, or belongs to another device or context. Pass a live one of this device.",
    701: "The block needs more registers or shared memory than the GPU has. Use a smaller block.",
    709: "The GPU's context has been destroyed, as by cudaDeviceReset. Restart the process.",
    801: "This driver or GPU lacks the feature. Update the driver.",
    802: (
        "A daemon that the driver needs is not running. "
        "On NVSwitch machines, start nvidia-fabricmanager at the driver's version."
    ),
    803: (
        "The driver library and the kernel module have different versions, as after an upgrade. "
        "Reboot, or take any stale libcuda out of LD_LIBRARY_PATH."
    ),
    804: (
        "A forward-compatibility libcuda was loaded, which this GPU does not support. "
        "Take the CUDA compat directory out of the library path, or update the driver."
    ),
    **dict.fromkeys(range(900, 909), _DURING_CAPTURE),
}
_DRIVER_INSIDE_WSL = (
    "WSL uses the driver of Windows. Remove any NVIDIA driver that was installed inside WSL, update that of Windows, "
    "and run `wsl --shutdown`."
)
_AT_START = {
    "Linux": {
        999: (
            "This usually means that the nvidia_uvm kernel module is missing or stuck, as after a suspend. "
            "Reload it (rmmod nvidia_uvm, then modprobe nvidia_uvm) or reboot."
        ),
    },
    "WSL": {
        NO_DEVICE: f"{_BY_CODE[NO_DEVICE]} {_DRIVER_INSIDE_WSL}",
        803: _DRIVER_INSIDE_WSL,
        999: _DRIVER_INSIDE_WSL,
    },
    "Windows": {
        NO_DEVICE: (
            "The driver sees no GPU. Check that CUDA_VISIBLE_DEVICES is unset or names one, that nvidia-smi lists it, "
            "and that a laptop's power mode has not switched it off."
        ),
        803: "The driver has been updated since Windows started. Restart Windows.",
    },
}


def remedy(code: int, forked: bool) -> str:
    """Advice for a failed driver call."""
    if forked and code == 3:
        return _AFTER_FORK
    return _AFTER_STICKY if code in STICKY else _BY_CODE.get(code, "Run `ricci doctor` to check the driver and GPU.")


def after_waiting(code: int) -> str | None:
    """Advice for a failed wait for one kernel, which is then known to be the cause."""
    return _AFTER_OWN_FAULT if code in STICKY else None


def for_context(code: int) -> str | None:
    """Advice for a context that cannot be made, where the driver calls prohibited mode an unknown error."""
    if code != 999:
        return None
    return "The GPU may be in prohibited compute mode. See nvidia-smi, or pick another with CUDA_VISIBLE_DEVICES."


def for_host_memory() -> str:
    advice = "Ask for less, or free some host memory."
    try:
        with open("/proc/meminfo") as report:
            kibibytes = next(int(line.split()[1]) for line in report if line.startswith("MemAvailable:"))
    except (OSError, StopIteration):
        return advice
    return f"{kibibytes * 1024:,} bytes are free. {advice}"


def startup_remedy(code: int, forked: bool) -> str:
    """Advice for a driver that does not start."""
    if code == 3:  # another library may have started CUDA, and forked, before Ricci was imported
        return _AFTER_FORK
    advice = _BY_CODE | _AT_START.get(host.system(), {})
    return advice.get(code, "Check that nvidia-smi works, or reinstall the driver.")
