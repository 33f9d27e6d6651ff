"""The doctor's report, and their text and JSON forms."""

from __future__ import annotations

import dataclasses
import json
import textwrap
from dataclasses import dataclass, field
from typing import Literal

Status = Literal["ok", "note", "warning", "failed"]
_PLACES: dict[int | str | None, str] = {None: "", "cpu": " on the reference device"}


@dataclass
class Check:
    name: str
    status: Status
    detail: str
    device: int | str | None = None
    figures: dict[str, float] = field(default_factory=dict)


@dataclass
class DriverInfo:
    path: str
    cuda_version: str


@dataclass
class DeviceInfo:
    index: int
    name: str
    target: str
    sm_count: int
    total_memory: int
    ptx_versions: list[str]


@dataclass
class Report:
    ricci_version: str
    python_version: str
    platform: str
    driver: DriverInfo | None = None
    devices: list[DeviceInfo] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(check.status != "failed" for check in self.checks)


def as_json(report: Report) -> str:
    fields = {"ok": report.ok, **dataclasses.asdict(report)}
    fields["checks"] = [{"ok": check.status != "failed", **dataclasses.asdict(check)} for check in report.checks]
    return json.dumps(fields, indent=2)


def as_text(report: Report) -> str:
    lines = [f"Ricci {report.ricci_version} on Python {report.python_version}, {report.platform}"]
    if report.driver:
        lines.append(f"Driver: {report.driver.path}, CUDA {report.driver.cuda_version}")
    for each in report.devices:
        lines.append(
            f"GPU {each.index}: {each.name}, {each.target}, {each.sm_count} SMs, {each.total_memory / 2**30:.1f} GiB"
        )
        lines.append(f"  PTX ISA accepted for {each.target}: {' '.join(each.ptx_versions) or 'none'}")
    lines.append("")
    for check in report.checks:
        where = _PLACES.get(check.device, f" on GPU {check.device}")
        lines += textwrap.wrap(
            f"{check.name}{where}: {check.detail}",
            110,
            initial_indent=f"{check.status:<9}",
            subsequent_indent=" " * 9,
            break_long_words=False,
            break_on_hyphens=False,
        )
    lines += ["", "Nothing is broken." if report.ok else "Something is broken: see above."]
    return "\n".join(lines)
