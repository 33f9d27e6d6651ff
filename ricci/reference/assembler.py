"""Asks NVIDIA's assembler what a kernel would need on the GPU that the reference device plays."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

from ricci._base.lazy import imported
from ricci._base.wording import callers_level, printable
from ricci._core.launch.library import Function
from ricci.reference import hardware
from ricci.reference.driver.library import ptx_in


class Resources(NamedTuple):
    registers: int
    local_bytes: int  # spills included

    @property
    def resident_warps(self) -> int:
        """Each quarter of an SM has a quarter of its registers, and gives them out in steps of 8 for each thread."""
        return 4 * (hardware.REGISTERS_PER_SM // 4 // (32 * 8 * max(-(-self.registers // 8), 1)))


def resources(function: Function, name: str) -> Resources | None:
    """None if the assembler is not installed, or with a warning if it fails."""
    if function.code is None or not (ptxas := _find_ptxas()):
        return None
    found = _assemble(ptxas, function.code, name, function.device.target)
    if isinstance(found, Resources):
        return found
    message = f"The registers of {name} are not counted, because {ptxas} refuses it: {found}"
    warnings.warn(message, RuntimeWarning, stacklevel=callers_level())
    return None


@functools.cache
def _find_ptxas() -> str | None:
    return imported("cuda.pathfinder").find_nvidia_binary_utility("ptxas") or shutil.which("ptxas")


@functools.lru_cache(maxsize=256)
def _assemble(ptxas: str, code: bytes, name: str, target: str) -> Resources | str:
    image = ptx_in(code, hardware.MODELS[target])
    arch = image.ptx_targets[0] if image.ptx_targets[0].startswith(target) else target  # sm_90a, for example
    # NVIDIA's compilers crash with a sanitizer preloaded.
    environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    with tempfile.TemporaryDirectory(prefix="ricci-") as folder:
        Path(folder, "in.ptx").write_bytes(image.data)
        command = [ptxas, "-v", f"-arch={arch}", f"--entry={name}", "in.ptx"]
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
    log = (result.stdout + result.stderr).decode("utf-8", "replace")
    registers = re.search(r"Used (\d+) registers", log)
    if result.returncode or not registers:
        return printable(log.partition("\n")[0])
    stack = re.findall(r"(\d+) bytes (?:stack frame|cumulative stack size)", log)
    return Resources(int(registers[1]), max(map(int, stack), default=0))
