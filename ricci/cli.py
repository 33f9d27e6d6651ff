"""The `ricci` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import ricci

__all__ = ["main"]


def _doctor(options: argparse.Namespace) -> int:
    from ricci.doctor import examine, findings

    found = examine.examine()
    print(findings.as_json(found) if options.json else findings.as_text(found))
    return 0 if found.ok else 1


def _inspect(options: argparse.Namespace) -> int:
    from ricci import inspection

    for line in inspection.describe(options.file):
        print(line)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ricci", description="Fast, checked GPU kernel launches from Python.")
    parser.add_argument("--version", action="version", version=f"ricci {ricci.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    summary = "check the driver and each GPU; exit 1 if something is broken"
    doctor = commands.add_parser("doctor", help=summary, description=summary)
    doctor.add_argument("--json", action="store_true", help="print one JSON object")
    doctor.set_defaults(run=_doctor)

    summary = "list a file's kernels, and say whether this machine can run them"
    inspect = commands.add_parser("inspect", help=summary, description=summary)
    inspect.add_argument("file", type=Path, metavar="FILE", help="PTX, a cubin or a fatbin")
    inspect.set_defaults(run=_inspect)

    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except ricci.RicciError as error:
        print(f"ricci: {error}", file=sys.stderr)
        return 1
