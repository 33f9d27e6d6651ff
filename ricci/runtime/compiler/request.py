"""Checks the arguments of `ricci.compile`, and makes them independent of the working directory."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ricci._base.encoding import decode
from ricci._base.wording import describe
from ricci.errors import ArgumentError, SourceNotFound
from ricci.ptx import binary, limits, text
from ricci.ptx import source as sources
from ricci.runtime import bundle
from ricci.runtime.compiler import includes

TEXT_NAME = "<source>"

_SIGNS_OF_CODE = re.compile(r"[\n\r\0;{]|^\s*#|__global__|__device__")
_PTX = re.compile(r"^\.version\s+\d+\.\d", re.MULTILINE)
_ARCH = re.compile(r"(?:sm_|compute_)?([1-9][0-9]{1,2}[af]?)")
_ARCH_OPTION = re.compile(r"(?:-arch|--gpu-architecture|-gencode|--generate-code)\b")
_PATH_OPTION = re.compile(r"(?:(-I|--include-path(?==|$))|-include(?==|$)|--pre-include(?==|$))[=\s]*(.*)", re.DOTALL)


class Request(NamedTuple):
    source: str
    name: str  # an absolute path, or TEXT_NAME
    options: tuple[str, ...]
    directories: tuple[str, ...]
    pre_includes: tuple[str, ...]

    @property
    def folder(self) -> str:
        """Where the source's own headers in quotes are looked for first."""
        return os.curdir if self.name == TEXT_NAME else os.path.dirname(self.name)


def read(source: object, options: object, include: object) -> Request:
    code, name = _read_source(source)
    directories = [_directory(each, "include") for each in _listed(include, "include", "directories")]
    others, pre_includes = [], []
    remaining = map(_option, _listed(options, "options", "strings"))
    for option in remaining:
        if _ARCH_OPTION.match(option.lstrip()):
            raise ArgumentError(f"options has {option!r}, but Ricci sets the target. Pass it as arch='sm_90'.")
        if not (match := _PATH_OPTION.fullmatch(option.lstrip())):
            if not option.isprintable():
                raise _bad_option(option)
            others.append(option.strip())
        elif not (path := _trimmed(match[2] or next(remaining, ""))):
            raise ArgumentError(f"The option {option!r} needs a path. Add one.")
        elif match[1]:
            directories.append(_directory(path, f"The option {match[1]}"))
        else:
            pre_includes.append(os.path.abspath(path) if os.path.isfile(path) else path)
    return Request(code, name, tuple(others), tuple(dict.fromkeys(directories)), tuple(pre_includes))


def architectures(arch: object) -> list[str]:
    """Empty for None."""
    if arch is None:
        return []
    return list(dict.fromkeys(map(_architecture, arch if isinstance(arch, list | tuple) and arch else [arch])))


def _architecture(arch: object) -> str:
    """The `90a` of `sm_90a`, `compute_90a` or `90a`."""
    match = _ARCH.fullmatch(arch) if isinstance(arch, str) else None
    if not match:
        raise ArgumentError(
            f"arch is a string such as 'sm_90', 'sm_90a', 'compute_90' or '90', or a list; got {describe(arch)}. "
            "Leave it out to compile for the current device."
        )
    return match[1]


def _read_source(source: object) -> tuple[str, str]:
    if isinstance(source, str):
        limits.check_text_size(source, "This source")
    if isinstance(source, str) and _SIGNS_OF_CODE.search(source) and not sources.is_file(source):
        code, name = source, TEXT_NAME
    elif isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        data = sources.read_file(path)
        if data.startswith((binary.ELF_MAGIC, binary.FATBIN_MAGIC, bundle.MAGIC)):
            raise ArgumentError(f"{path} is compiled already. Use ricci.load.")
        code, name = decode(data), _absolute(path)
    else:
        raise ArgumentError(f"Expected CUDA C++ as a string, or a path; got {describe(source)}.")
    code = includes.plain(code)
    if "\0" in code:
        line = code.count("\n", 0, code.index("\0")) + 1
        raise ArgumentError(f"{name} has a NUL character in line {line}. Remove it, or write it as \\0.")
    if _PTX.match(text.without_comments(code).lstrip()):
        raise ArgumentError(f"{name} is PTX, not CUDA C++. Use ricci.load.")
    return code, name


def _absolute(path: str) -> str:
    directory, name = os.path.split(path)
    return os.path.join(os.path.realpath(directory), name)


def _listed(value: object, argument: str, what: str) -> list[Any]:
    if isinstance(value, str | bytes | os.PathLike):
        raise ArgumentError(f"{argument} is a list of {what}; got {describe(value)}. Write {argument}=[...].")
    # A set has no stable order, and a dict would lose its values.
    if not isinstance(value, Iterable) or isinstance(value, set | frozenset | dict):
        raise ArgumentError(f"{argument} is a list or tuple of {what}; got {describe(value)}.")
    return list(value)


def _option(option: object) -> str:
    if not isinstance(option, str) or not option.strip() or "\0" in option:
        raise _bad_option(option)
    return option


def _bad_option(option: object) -> ArgumentError:
    return ArgumentError(
        f"Each option is a string such as '-DN=4', in one line and without NUL; got {describe(option)}."
    )


def _trimmed(path: str) -> str:
    return path if os.path.exists(path) else path.strip()


def _directory(path: object, origin: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"{origin} takes directories, as strings or paths; got {describe(path)}.")
    spelled = os.fsdecode(path)
    if not os.path.isdir(spelled):
        raise SourceNotFound(
            f"{origin} names {spelled[:200]!r}, which is no directory (looking from {os.getcwd()}). "
            "Pass the directory that holds the headers."
        )
    return os.path.realpath(spelled)
