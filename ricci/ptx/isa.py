"""PTX ISA versions and GPU targets: which go together, and which a driver accepts."""

from __future__ import annotations

import re
from collections.abc import Callable

Version = tuple[int, int]

# Each ISA version, with the first CUDA release and driver branch that accept it.
RELEASES: dict[Version, tuple[Version, int | None]] = {
    **{(7, minor): ((11, minor), branch) for minor, branch in enumerate((450, 455, 460, 465, 470, 495, 510, 515, 520))},
    **{(8, minor): ((12, minor), branch) for minor, branch in enumerate((525, 530, 535, 545, 550, 555))},
    (8, 6): ((12, 7), 565),
    (8, 7): ((12, 8), 570),
    (8, 8): ((12, 9), 575),
    **{(9, minor): ((13, minor), branch) for minor, branch in enumerate((580, 590, 595, 610, 615, None))},
}

# The driver's codes for "this code is wrong", as opposed to "the driver is in trouble".
INVALID_CODE_ERRORS = frozenset({200, 209, 218, 222, 300, 302, 303})

_FIRST_VERSION: dict[Version, str] = {
    (2, 0): "20 21",
    (3, 0): "30",
    (3, 1): "35",
    (4, 0): "32 50",
    (4, 1): "37 52",
    (4, 2): "53",
    (5, 0): "60 61 62",
    (6, 0): "70",
    (6, 1): "72",
    (6, 3): "75",
    (7, 0): "80",
    (7, 1): "86",
    (7, 4): "87",
    (7, 8): "89 90",
    (8, 0): "90a",
    (8, 6): "100 100a 101 101a",
    (8, 7): "120 120a",
    (8, 8): "100f 101f 103 103a 103f 120f 121 121a 121f",
    (9, 0): "88 110 110a 110f",
    (9, 4): "107 107a 107f",
}
_MINIMUM = {f"sm_{name}": version for version, names in _FIRST_VERSION.items() for name in names.split()}
_TARGET = re.compile(r"(?:sm|compute)_(\d{1,2})(\d)([af]?)")


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def target_name(capability: Version) -> str:
    return f"sm_{capability[0]}{capability[1]}"


def minimum_version(target: str) -> Version | None:
    """The first ISA version that has `target`, if the target is known."""
    return _MINIMUM.get(target.replace("compute_", "sm_"))


def newest_version(cuda: Version) -> Version:
    """The newest known ISA version that a driver for this CUDA release accepts."""
    return max(version for version, (release, _) in RELEASES.items() if release <= cuda)


def requirement(version: Version) -> str:
    """The driver that an ISA version needs, in words."""
    if version not in RELEASES:
        return "a newer driver"
    cuda, branch = RELEASES[version]
    return f"a driver for CUDA {dotted(cuda)}" + (f" (release {branch} or newer)" if branch else "")


def runs_on(target: str, capability: Version, *, machine_code: bool = False) -> bool:
    """Whether PTX, or machine code, for `target` can run on a GPU. The driver judges unknown targets."""
    match = _TARGET.fullmatch(target)
    if not match:
        return True
    built_for, suffix = (int(match[1]), int(match[2])), match[3]
    if suffix == "a":
        return capability == built_for
    if suffix == "f" or machine_code:
        return capability[0] == built_for[0] and capability >= built_for
    return capability >= built_for


def probe_versions(target: str, accepts: Callable[[bytes], bool]) -> list[Version]:
    """The ISA versions for which `accepts` takes an empty kernel for `target`, oldest first."""
    newest_known = max(RELEASES)
    oldest = minimum_version(target) or min(RELEASES)
    candidates = [(major, minor) for major in range(oldest[0], newest_known[0] + 3) for minor in range(10)]
    return [
        version
        for version in candidates
        if version >= oldest
        and accepts(
            f".version {dotted(version)}\n.target {target}\n.address_size 64\n"
            ".visible .entry probe() { ret; }\n".encode()
        )
    ]
