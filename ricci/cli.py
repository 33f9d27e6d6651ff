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


def _profile(options: argparse.Namespace) -> int:
    from ricci.profiler import script

    # One list, because argparse would take a `--` after the script for its own.
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    return script.run(command[0], command[1:], options.output, options.serialize)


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

    summary = "run a Python script, and report the time of each kernel"
    usage = "%(prog)s [-h] [-o TRACE] [--serialize] SCRIPT [ARGUMENT ...]"
    profile = commands.add_parser("profile", help=summary, description=summary, usage=usage)
    profile.add_argument("-o", "--output", type=Path, metavar="TRACE", help="also write a trace for Perfetto")
    profile.add_argument("--serialize", action="store_true", help="run one kernel at a time")
    profile.add_argument("command", nargs=argparse.PARSER, metavar="SCRIPT", help="the script and its arguments")
    profile.set_defaults(run=_profile)

    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except ricci.RicciError as error:
        print(f"ricci: {error}", file=sys.stderr)
        return 1
