"""Builds a program with nvcc, as a shared library whose calls to CUDA are left for the stand-in."""

from __future__ import annotations

import codecs
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ricci._base import cache, console
from ricci._base.wording import install_command
from ricci.errors import ArgumentError, CompileError, SourceNotFound
from ricci.reference import hardware
from ricci.runtime.compiler import dependencies, nvcc
from ricci.runtime.compiler.dependencies import Dependencies, Snapshot
from ricci.tools.cudart import entries

_SOURCE_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")
_LINKED = re.compile(r".*\.[oa]")
# Options for a GPU's code, NVIDIA's runtime or the output, which the stand-in chooses itself. Each has a value.
_REPLACED = re.compile(
    r"(-arch|--gpu-architecture|-code|--gpu-code|-gencode|--generate-code|--?cudart|-o|--output-file)(=.*)?"
)
_FOR_A_TOOL = r"(?:-X\w+|--\w+-options)"
_INCLUDE_OPTION = re.compile(r"\0(?:-I|--include-path|-isystem)[=\0]?([^\0]+)")
_CUDA_LIBRARY = re.compile(r"cuda|cudart(_static)?|cudadevrt")
# nvcc gives paths and options to a shell, and a file's name to tools that split it at commas.
_NOT_IN_PATHS = re.compile(r'[$`"\\\n]|,(?!.*/)')
# It puts an option in double quotes, unless that is for another tool.
_NOT_IN_OPTIONS = re.compile(rf'.*?([$`\n]|\\\\")|{_FOR_A_TOOL}=.*?([;&|<>()])')
_NO_PROGRAM = re.compile(
    r"-(h|V|c|dc|dw|dlink|E|M|MM|cuda|ptx|cubin|fatbin|lib|run|dryrun)"
    r"|--(help|version|compile|device-(c|w|link)|preprocess|cuda|ptx|cubin|fatbin|lib|run|dryrun)"
)
_OWN_ARGUMENTS = "Put the program's own arguments after `--`."
# The loader holds its lock while it runs constructors. One that waited for a kernel would wait for ever, as soon as
# the device's thread needed the loader. So this script hides them from it.
_LINKER_SCRIPT = """SECTIONS {
    .ricci_constructors : ALIGN(8) {
        ricci_constructors = .;
        KEEP(*(SORT_BY_INIT_PRIORITY(.init_array.*))) KEEP(*(.init_array)) QUAD(0)
    }
} INSERT BEFORE .fini_array;"""
# -Bsymbolic keeps the program's own names from meaning those of a library that Python has loaded.
_LINKER_OPTIONS = "-Bsymbolic,--wrap=_exit,--wrap=_Exit,--wrap=quick_exit,--wrap=pthread_exit"
_SHARED = ("-shared", "-cudart=none", "-cudadevrt=none", "-nodlink")
_SUPPORT = Path(__file__).with_name("support.c")
_IN_SUPPORT = {
    "cudaGetDeviceProperties",
    "cudaRuntimeGetVersion",
    "cudaDriverGetVersion",
    "cuDriverGetVersion",
    "cudaCreateChannelDesc",
}
_FOR_SUPPORT = {"cudaDeviceGetAttribute", "cuDeviceGetName", "cuDeviceTotalMem_v2"}
_ENVIRONMENT = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "CPATH", "CPLUS_INCLUDE_PATH", "PATH")


class Command(NamedTuple):
    """The words of an nvcc command line."""

    sources: list[str]
    options: list[str]
    language: list[str]  # the option -x, which must not apply to objects
    linked: list[str]  # objects and libraries


class Built(NamedTuple):
    program: bytes
    stubs: bytes  # a library that defines `symbols`, each as its element of the array `ricci_functions`
    symbols: list[str]
    support: bytes


def read_command(words: Sequence[str]) -> Command:
    command, rest, follows_option = Command([], [], [], []), iter(words), False
    for word in rest:
        if _NO_PROGRAM.fullmatch(word):
            raise ArgumentError(f"With {word}, nvcc builds no program for `ricci exec` to run. {_OWN_ARGUMENTS}")
        if re.fullmatch(_FOR_A_TOOL, word):  # Its value is another tool's option, whatever it looks like.
            word = f"{word}={next(rest, '')}"
        if replaced := _REPLACED.fullmatch(word):
            if not replaced[2]:
                next(rest, None)
        elif word.partition("=")[0] in ("-x", "--x"):
            command.language.append(word := f"-x={word.partition('=')[2] or next(rest, '')}")
        elif word.startswith("-l") and word not in ("-lineinfo", "-link", "-lto"):
            name = word[2:].removeprefix("=") or next(rest, "")
            word = f"-l{name}"
            if not (_CUDA_LIBRARY.fullmatch(name) or entries.library_of(name)):
                command.linked.append(word)
        elif not word.startswith("-") and (word.endswith(_SOURCE_SUFFIXES) or _LINKED.fullmatch(word)):
            _check_input(word)
            (command.sources if word.endswith(_SOURCE_SUFFIXES) else command.linked).append(word)
        elif word.startswith("-") or follows_option:
            command.options.append(word)
        else:
            raise ArgumentError(
                f"{word!r} is no Python script, no source ({', '.join(_SOURCE_SUFFIXES)}) and no option of nvcc. "
                + _OWN_ARGUMENTS
            )
        if found := _NOT_IN_OPTIONS.match(word):
            raise ArgumentError(f"nvcc would let a shell act on the {found[1] or found[2]} in {word}. Do without it.")
        follows_option = word.startswith("-") and "=" not in word
    if not command.sources:
        raise ArgumentError("There is nothing to run. Name a .cu file or a Python script.")
    return command


def _check_path(path: str, remedy: str) -> None:
    for each in (os.path.abspath(path), os.path.realpath(path)):
        if found := _NOT_IN_PATHS.search(each):
            raise ArgumentError(f"nvcc cannot take a path with {found[0]!r} in it, as {each!r} has. {remedy}.")


def _check_input(path: str) -> None:
    if not os.path.isfile(path):
        raise SourceNotFound(f"There is no file {path}.")
    _check_path(path, "Rename or move the file")
    with open(path, "rb") as file:
        if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise ArgumentError(f"{path} is in UTF-16, which nvcc cannot read. Save it as UTF-8.")


def build(command: Command) -> Built:
    _check_path(tempfile.gettempdir(), "Set TMPDIR to another folder")
    compiler = nvcc.load()
    if compiler.version[0] != 13:
        raise CompileError(f"`ricci exec` stands in for CUDA 13, but found {compiler}. Run {install_command('nvcc')}.")
    major, minor = hardware.CAPABILITY
    target = f"compute_{major}{minor}{'a' if major == 9 else ''}"
    lines = [] if {"-G", "--device-debug"} & set(command.options) else ["-lineinfo"]
    options = [f"-gencode=arch={target},code={target}", *lines, "-Xcompiler=-fPIC,-g1", *command.options]
    with tempfile.TemporaryDirectory(prefix="ricci-") as folder:
        objects = [os.path.join(folder, f"{number}.o") for number in range(len(command.sources))]
        for source, output in zip(command.sources, objects, strict=True):
            _compile(source, options + command.language, output)
        program, script = os.path.join(folder, "program.so"), Path(folder, "program.ld")
        script.write_text(_LINKER_SCRIPT)
        linking = [*_SHARED, f'-Xlinker={_LINKER_OPTIONS},"-T{script}"', *objects, *command.linked]
        _run([*options, *linking, "-o", program], "The program does not link")
        listed = subprocess.run(["nm", "-D", "-u", program], capture_output=True, text=True, check=True).stdout
        symbols = sorted({*filter(entries.CUDA_SYMBOL.fullmatch, listed.split()), *_FOR_SUPPORT} - _IN_SUPPORT)
        support = _library(_SUPPORT.read_text(), folder)
        return Built(Path(program).read_bytes(), _stubs(symbols, folder), symbols, support)


def _run(arguments: list[str], failure: str) -> str:
    status, printed = nvcc.load().run(arguments)
    if status:
        header = re.search(r"fatal error: (\S+): No such file", printed)
        library = header and "_kernel" not in header[1] and entries.library_of(header[1])
        lack = f"\nThat header is of {library}, which `ricci exec` lacks. Run the program on a GPU." if library else ""
        hint = f"\n{_OWN_ARGUMENTS}" if re.search("Unknown option|Don't know what to do", printed) else ""
        raise CompileError(f"{failure}.\n{printed}{lack}{hint}", printed)
    return printed


def _compile(source: str, options: list[str], output: str) -> None:
    """Takes the object from the cache if nvcc would read the same files again."""
    compiler, named = nvcc.load(), _INCLUDE_OPTION.findall("\0" + "\0".join(options))
    folders = [os.path.abspath(each) for each in (os.path.dirname(source), *",".join(named).split(","))]

    def snapshot(found: Dependencies) -> Snapshot:
        return Snapshot(found, folders, compiler.root, None)

    environment = [os.environ.get(each) for each in _ENVIRONMENT]
    key = cache.key_of("exec object", compiler.identity, os.getcwd(), source, options, environment)
    header, _, data = (cache.read(key) or b"").partition(b"\n")
    log, fingerprint, listed = json.loads(header or b'["", null, null]')
    if listed and snapshot(Dependencies(*listed)).fingerprint == fingerprint:
        Path(output).write_bytes(data)
    else:
        started, rule = time.time_ns(), Path(f"{output}.d")
        log = _run([*options, "-c", source, "-o", output, "-MD", "-MF", str(rule)], f"{source} does not compile")
        words = re.findall(r"(?:\\ |[^\s\\])+", os.fsdecode(rule.read_bytes()).partition(" : ")[2])
        found = dependencies.of([os.path.abspath(each.replace("\\ ", " ")) for each in words], "")
        if (taken := snapshot(found)).is_cacheable and not found.have_changed_since(started):
            cache.write(key, json.dumps([log, taken.fingerprint, found]).encode() + b"\n" + Path(output).read_bytes())
    if log:
        console.print_error(log)


def _stubs(symbols: list[str], folder: str) -> bytes:
    """An indirect function lets the loader bind a symbol to any address, whatever its prototype."""
    lines = [f"void* ricci_functions[{len(symbols)}];"]
    for number, symbol in enumerate(symbols):
        lines.append(f"static void* find_{number}(void) {{ return ricci_functions[{number}]; }}")
        lines.append(f'void {symbol}(void) __attribute__((ifunc("find_{number}")));')
    return _library("\n".join(lines), folder)


def _library(text: str, folder: str) -> bytes:
    """Compiles C."""
    key = cache.key_of("exec library", nvcc.load().identity, text)
    if (library := cache.read(key)) is None:
        source, output = Path(folder, "library.c"), Path(folder, "library.so")
        source.write_text(text)
        _run([*_SHARED, "-Xcompiler=-fPIC", str(source), "-o", str(output)], "The stand-in does not compile")
        cache.write(key, library := output.read_bytes())
    return library
