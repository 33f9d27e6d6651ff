"""`ricci check`, `ricci emit` and `ricci run`."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import ParamSpec

from ricci._base import console
from ricci._base.wording import suggestion
from ricci.errors import ArgumentError
from ricci.lang.calls import module
from ricci.lang.calls.options import Options
from ricci.lang.checker import checked, program
from ricci.lang.frontend import syntax
from ricci.lang.frontend.diagnostics import ProgramError
from ricci.lang.ir.ssa import Program

P = ParamSpec("P")
_ADD_DIM = "Add --dim {}=SIZE."


def _reporting(command: Callable[P, None]) -> Callable[P, int]:
    @functools.wraps(command)
    def run(*args: P.args, **keywords: P.kwargs) -> int:
        try:
            command(*args, **keywords)
        except ProgramError as error:
            console.print_error(error.text(_wants_colour()))
        except ArgumentError as error:
            console.print_error(f"ricci: {error}")
        else:
            return 0
        return 1

    return run


def _wants_colour() -> bool:
    is_terminal = sys.stderr is sys.__stderr__ and os.isatty(2)
    return is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


@_reporting
def _check(path: Path) -> None:
    program.check(module.read(path))


def check(paths: Sequence[Path]) -> int:
    return max([_check(path) for path in paths])


def _function(path: Path, name: str) -> checked.Item:
    items = {key: item for key, item in program.check(module.read(path)).items() if item.definition.keyword == "fn"}
    if name not in items:
        own = [key for key in items if items[key] is not program.prelude().get(key)]
        hint = suggestion(name, items) or f" It has {', '.join(own) or 'none'}."
        raise ArgumentError(f"{path} has no function {name!r}.{hint}")
    return items[name]


def _dims(options: Sequence[str]) -> dict[str, int]:
    dims = {}
    for option in (each for text in options for each in text.split(",")):
        name, _, size = option.partition("=")
        if not (size.isascii() and size.isdigit() and len(size) < 20):
            raise ArgumentError(f"--dim takes a name and a size, like B=128, but got {option!r}.")
        dims[name] = int(size)
    return dims


@_reporting
def emit(path: Path, function: str, dims: Sequence[str], after: str | None, target: str | None, tf32: bool) -> None:
    if target is None and not tf32:
        raise ArgumentError("--no-tf32 changes only PTX. Add --target, as in --target sm_90a.")
    item = _function(path, function)
    lines: Iterable[str]
    if after == "parse":
        lines = syntax.outline(item.definition)
    elif after == "check":
        lines = checked.listing(item)
    else:
        from ricci.lang.calls import boundary, calling
        from ricci.lang.ir.listing import listing

        bindings = boundary.read_dims(item, _dims(dims))
        boundary.require_all(item, bindings, _ADD_DIM)
        if target is None:
            lines = listing(calling.compiled(item, bindings, until=after or "simplify"))
        else:
            lines = [_ptx(item, calling.compiled(item, bindings, tf32=tf32), target, tf32).rstrip()]
    console.print_result("\n".join(lines))


def _ptx(item: checked.Item, compiled: Program, target: str, tf32: bool) -> str:
    from ricci.lang.gpu import compiler, machine

    try:
        return compiler.module_text(item.name, compiled, machine.of_target(target, tf32))
    except machine.Unsupported as reason:
        raise ArgumentError(f"{item.name} cannot be compiled to PTX, since {reason}. Use smaller sizes.") from None


@_reporting
def run(path: Path, function: str, inputs: Sequence[str], dims: Sequence[str], output: Path | None) -> None:
    from ricci._core.device.device import device as find_device
    from ricci.lang.calls import calling
    from ricci.tools import argument_files, result_files

    item = _function(path, function)
    if output is not None:
        result_files.check_output(output, item.type)
    arguments = argument_files.read_arguments(item, inputs)
    with find_device("cpu"):
        result = calling.Caller(item, Options()).with_dims((), arguments, _dims(dims), _ADD_DIM)
    result_files.write(result, output)
