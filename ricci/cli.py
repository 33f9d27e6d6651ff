"""The `ricci` command."""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ricci
from ricci._base import console

__all__ = ["main"]

_NO_SANITIZE = "--no-sanitize"


def _doctor(options: argparse.Namespace) -> int:
    from ricci.tools.doctor import examine, report

    found = examine.examine()
    console.print_result(report.as_json(found) if options.json else report.as_text(found))
    return 0 if found.ok else 1


def _inspect(options: argparse.Namespace) -> int:
    from ricci.tools import inspection

    for line in inspection.describe(options.file):
        console.print_result(line)
    return 0


def _build(options: argparse.Namespace) -> int:
    from ricci.tools import build

    passed = [*(f"-I{each}" for each in options.include), *(f"-D{each}" for each in options.define), *options.option]
    return build.run(options.files, options.output, options.arch, options.kernel, options.compiler, passed)


def _profile(options: argparse.Namespace) -> int:
    from ricci.tools import profile_script

    # One list, because argparse would take a `--` after the script for its own.
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    return profile_script.run(command[0], command[1:], options.output, options.serialize, options.counters)


def _exec(options: argparse.Namespace) -> int:
    words, sanitize = options.words, options.sanitize
    if words[0].endswith(".py"):
        from ricci.tools import exec_script

        return exec_script.run(words[0], words[2:] if words[1:2] == ["--"] else words[1:], sanitize)
    if sys.platform != "linux":
        raise ricci.RicciError("`ricci exec` runs CUDA programs only on Linux. Use WSL, or a container.")
    from ricci.tools.cudart import process

    end = words.index("--") if "--" in words else len(words)
    building = [each for each in words[:end] if each != _NO_SANITIZE]
    process.run(building, words[end + 1 :], sanitize and len(building) == end)


def _check(options: argparse.Namespace) -> int:
    from ricci.tools import language

    return language.check(options.files)


def _run(options: argparse.Namespace) -> int:
    from ricci.tools import language

    return language.run(options.file, options.function, options.inputs, options.dim, options.output)


def _emit(options: argparse.Namespace) -> int:
    from ricci.tools import language

    return language.emit(options.file, options.function, options.dim, options.after, options.target, options.tf32)


def _add_language(commands: argparse._SubParsersAction[_Parser]) -> None:
    summary = "check programs in the Ricci language; exit 1 if one has errors"
    check = commands.add_parser("check", help=summary, description=summary)
    check.add_argument("files", nargs="+", type=Path, metavar="FILE")
    check.set_defaults(run=_check)

    function = _Parser(add_help=False)
    function.add_argument("file", type=Path, metavar="FILE", help="a .ri file")
    function.add_argument("function", metavar="FUNCTION")
    function.add_argument("--dim", action="append", default=[], metavar="NAME=SIZE", help="a dimension; repeatable")

    summary = "call a function of a .ri file, and print or save its result"
    run = commands.add_parser("run", help=summary, description=summary, parents=[function])
    forms = "NAME=VALUE, the next parameter's VALUE, or an .npz of arguments; a VALUE is a number, a .npy or an .npz"
    run.add_argument("inputs", nargs="*", default=[], metavar="INPUT", help=forms)
    run.add_argument("-o", "--output", type=Path, metavar="FILE", help="a .npy or .npz file for the result")
    run.set_defaults(run=_run)

    summary = "show a function of a .ri file as PTX, or as it is after a pass"
    emit = commands.add_parser("emit", help=summary, description=summary, parents=[function])
    passes = ("parse", "check", "specialize", "differentiate", "simplify")
    form = emit.add_mutually_exclusive_group()
    form.add_argument("--after", choices=passes, help=f"the pass; by default, {passes[-1]}")
    form.add_argument("--target", help="print one PTX module for this target, such as sm_80 or sm_90a")
    emit.add_argument("--no-tf32", dest="tf32", action="store_false", help="multiply f32 matrices exactly")
    emit.set_defaults(run=_emit)


def _add_build(commands: argparse._SubParsersAction[_Parser]) -> None:
    summary = "compile CUDA C++ into a bundle, which loads with no compiler"
    build = commands.add_parser("build", help=summary, description=summary)
    build.add_argument("files", nargs="+", type=Path, metavar="FILE", help="CUDA C++ or PTX; several are linked")
    build.add_argument("-o", "--output", type=Path, metavar="BUNDLE", help="by default, the first FILE's name + .ricci")
    build.add_argument("--compiler", choices=("nvrtc", "nvcc"), default="nvrtc", help="nvcc also takes host code")
    for flag, name, metavar, meaning in (
        ("--arch", "arch", "LIST", "targets, such as sm_80,sm_90a; by default, the current device's"),
        ("--kernel", "kernel", "NAME", 'a template to instantiate, such as "cube<float>"; repeatable'),
        ("-I", "include", "DIRECTORY", "where to search for headers; repeatable"),
        ("-D", "define", "MACRO", "a macro, as NAME or NAME=VALUE; repeatable"),
        ("--option", "option", "OPTION", "for the compiler, as in --option=-std=c++20; repeatable"),
    ):
        build.add_argument(flag, dest=name, action="append", default=[], metavar=metavar, help=meaning)
    build.set_defaults(run=_build)


class _Parser(argparse.ArgumentParser):
    def _print_message(self, message: str, file: Any = None) -> None:
        # argparse's own ignores a failed write, or leaves it for Python to report at exit.
        (console.print_result if file is sys.stdout else console.print_error)(message.removesuffix("\n"))


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="ricci", description="Fast, checked GPU kernel launches from Python.")
    parser.add_argument("--version", action="version", version=f"ricci {ricci.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    summary = "check the driver and each GPU; exit 1 if something is broken"
    doctor = commands.add_parser("doctor", help=summary, description=summary)
    doctor.add_argument("--json", action="store_true", help="print one JSON object")
    doctor.set_defaults(run=_doctor)

    summary = "list a file's kernels, and say whether this machine can run them"
    inspect = commands.add_parser("inspect", help=summary, description=summary)
    inspect.add_argument("file", type=Path, metavar="FILE", help="PTX, a cubin, a fatbin or a bundle")
    inspect.set_defaults(run=_inspect)

    summary = "run a Python script, and report the time of each kernel"
    usage = "%(prog)s [-h] [-o TRACE] [--serialize] [--counters] SCRIPT [ARGUMENT ...]"
    profile = commands.add_parser("profile", help=summary, description=summary, usage=usage)
    profile.add_argument("-o", "--output", type=Path, metavar="TRACE", help="also write a trace for Perfetto")
    profile.add_argument("--serialize", action="store_true", help="run one kernel at a time")
    profile.add_argument("--counters", action="store_true", help="count sectors and bank conflicts, on the CPU")
    profile.add_argument("command", nargs=argparse.PARSER, metavar="SCRIPT", help="the script and its arguments")
    profile.set_defaults(run=_profile)

    summary = "run a CUDA program on the reference device, or a Python script with Triton's launches through Ricci"
    usage = (
        "%(prog)s [-h] [--no-sanitize] PROGRAM.cu [SOURCE | NVCC_OPTION ...] [-- ARGUMENT ...]\n"
        "       %(prog)s [-h] [--no-sanitize] SCRIPT.py [ARGUMENT ...]"
    )
    execute = commands.add_parser("exec", help=summary, description=summary, usage=usage)
    execute.add_argument(_NO_SANITIZE, dest="sanitize", action="store_false", help="do not check for races")
    execute.set_defaults(run=_exec)

    _add_build(commands)
    _add_language(commands)

    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] == ["exec"]:
        # The rest is for nvcc or the program, and argparse would take options from it.
        own = list(itertools.takewhile({"-h", "--help", _NO_SANITIZE}.__contains__, words[1:]))
        options = parser.parse_args(["exec", *own])
        options.words = words[1 + len(own) :] or execute.error("name a .cu file or a Python script")
        return options
    options, extra = parser.parse_known_args(words)
    # argparse loses the inputs that follow an option.
    if extra and (options.run is not _run or any(each.startswith("-") for each in extra)):
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    options.inputs = [*getattr(options, "inputs", ()), *extra]
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = _parse(arguments)
        return int(options.run(options))
    except ricci.RicciError as error:
        if not (isinstance(error, console.OutputError) and error.is_broken_pipe):
            console.print_error(f"ricci: {error}")
        return 1
