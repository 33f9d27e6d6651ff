"""`Program`: a source with everything that decides what it compiles to."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ricci._base import cache, cache_lock
from ricci._base.wording import install_command
from ricci._core.device.device import Device
from ricci._version import __version__
from ricci.errors import ArgumentError, CompileError
from ricci.ptx import binary, isa, parser, text
from ricci.ptx.image import Entry, Image
from ricci.runtime.compiler import dwarf, includes, nvrtc, source_types, standard_headers, variables
from ricci.runtime.compiler.request import TEXT_NAME, Request
from ricci.runtime.cpp_types import CppType

_DEBUG_OPTIONS = frozenset({"-G", "--device-debug", "-lineinfo", "--generate-line-info"})
# Options that would keep the types out of the debug information. Some take their value as the next option.
_OPTIMIZATION = re.compile(r"--?(?:dopt|Ofast-compile|Ofc|lineinfo|generate-line-info|G|device-debug)(=.*| .*)?")
_KERNEL = re.compile(r"\b__global__\b[^;{}]*?\b(?!__)(\w+)\s*\(")


class Build(NamedTuple):
    image: Image
    lowered: dict[str, str]  # the symbol for each name expression
    variables: dict[str, variables.Variable]


class Program:
    def __init__(self, request: Request, arch: str | None, on: Device) -> None:
        compiler = nvrtc.load()
        self.request = request
        self.arch = _supported(arch, on, compiler)
        self.needs_cubin = on._driver.runs_machine_code and (
            isa.newest_version(on._driver.version) < isa.newest_version(compiler.version)
        )
        scan = self._scan(compiler)
        self._fingerprint = scan.fingerprint
        texts = map(text.without_comments, (request.source, *scan.texts.values()))
        # Only for suggestions, so a name that this misses does no harm.
        self.kernel_names = list(dict.fromkeys(name for each in texts for name in _KERNEL.findall(each)))

    def build(self, expressions: Sequence[str] = (), known: Mapping[str, Entry] | None = None) -> Build:
        """The code with these C++ names instantiated. `known` has the entries of earlier builds."""
        compiler = nvrtc.load()
        options = self._options(compiler, self.needs_cubin, self.request.options)
        output = _unpack(self._compile(compiler, options, list(expressions), _pack))
        if not output.ptx:
            raise CompileError(f"NVRTC made no PTX for {self.request.name}. Remove options such as -dlto.")
        ptx = output.ptx.decode("utf-8", "replace")
        image = parser.parse(ptx)
        entries = self._typed(compiler, image.entries or {}, list(expressions), known or {})
        if self.needs_cubin:  # a cubin has only the parameters' sizes, so the entries still come from the PTX
            image = binary.read_cubin(output.cubin)
        return Build(dataclasses.replace(image, entries=entries), output.lowered, variables.declared_in(ptx))

    def _typed(
        self, compiler: nvrtc.Nvrtc, entries: dict[str, Entry], expressions: list[str], known: Mapping[str, Entry]
    ) -> dict[str, Entry]:
        """The entries, with the types that their names do not tell."""
        entries = {symbol: known.get(symbol, entry) for symbol, entry in entries.items()}
        wanted = [symbol for symbol, entry in entries.items() if symbol not in known and source_types.are_needed(entry)]
        if not wanted:
            return entries

        def extract(output: nvrtc.Output) -> bytes:
            return json.dumps(source_types.read(output.ptx.decode("utf-8", "replace"), entries)).encode()

        options = self._options(compiler, False, _for_debugging(self.request.options))
        failure = f"The debug information of {compiler} does not have them."
        learned = {}
        try:
            learned = json.loads(self._compile(compiler, options, expressions, extract, "types"))
            if probes := "".join(source_types.probe(symbol) for symbol in wanted if symbol not in learned):
                learned |= json.loads(self._compile(compiler, options, expressions, extract, "types", probes))
        except CompileError as error:
            failure = f"Ricci learns them by compiling with -G, and then {error}"
        except dwarf.Unreadable as error:
            failure = f"The debug information of {compiler} cannot be read, as {error}."
        for symbol in wanted:
            types = [CppType(*each) for each in learned.get(symbol, ())]
            entries[symbol] = source_types.attach(entries[symbol], types, failure)
        return entries

    def _compile(
        self,
        compiler: nvrtc.Nvrtc,
        options: list[str],
        expressions: list[str],
        extract: Callable[[nvrtc.Output], bytes],
        purpose: str = "code",
        appendix: str = "",
    ) -> bytes:
        """What `extract` makes of the compiler's output, from the cache if it is there."""
        scan = self._scan(compiler)
        if scan.fingerprint != self._fingerprint:
            raise CompileError(
                f"The headers of {self.request.name} have changed or moved since it was compiled, so more code "
                "would not match the module. Call ricci.compile again."
            )
        source, name, headers = self.request.source + appendix, self.request.name, _headers_in_memory(scan, compiler)
        if not scan.is_cacheable:
            return extract(compiler.compile(source, name, options, headers, expressions))
        inputs = source, name, options, sorted(headers.items()), expressions, scan.fingerprint
        key = cache.key_of(purpose, __version__, compiler.identity, inputs)
        if stored := cache.read(key):
            return stored
        with cache_lock.held(key):
            if stored := cache.read(key):
                return stored
            result = extract(compiler.compile(source, name, options, headers, expressions))
            # If a header was saved meanwhile, nobody knows which version NVRTC read.
            if self._scan(compiler).fingerprint == scan.fingerprint:
                cache.write(key, result)
            return result

    def _scan(self, compiler: nvrtc.Nvrtc) -> includes.Scan:
        request = self.request
        return includes.Scan(
            request.source,
            os.curdir if request.name == TEXT_NAME else os.path.dirname(request.name),
            [each for each in request.directories if each not in compiler.header_directories],
            request.pre_includes,
            compiler.header_names.union(standard_headers.HEADERS),
        )

    def _options(self, compiler: nvrtc.Nvrtc, cubin: bool, own: Sequence[str]) -> list[str]:
        # NVRTC trims the spaces at the end of an option.
        directories = [each + os.sep if each != each.rstrip() else each for each in self.request.directories]
        return [
            f"--gpu-architecture={'sm' if cubin else 'compute'}_{self.arch}",
            *(["--generate-line-info"] if _DEBUG_OPTIONS.isdisjoint(own) else []),
            "--diag-suppress=47",  # CUDA's headers define the prelude's limits again
            *(f"--include-path={each}" for each in (*directories, *compiler.header_directories)),
            *(f"--pre-include={each}" for each in (standard_headers.PRELUDE_NAME, *self.request.pre_includes)),
            *own,
        ]


def _for_debugging(options: Sequence[str]) -> list[str]:
    """Options under which the same source is compiled with full debug information."""
    kept, remaining = [], iter(options)
    for option in remaining:
        if not (match := _OPTIMIZATION.fullmatch(option)):
            kept.append(option)
        elif not match[1] and option not in _DEBUG_OPTIONS:
            next(remaining, None)
    is_debug = "-G" in options or "--device-debug" in options
    return [*kept, "-G", *([] if is_debug else [f"-D{standard_headers.HIDE_DEBUGGING}"])]


def _supported(arch: str | None, on: Device, compiler: nvrtc.Nvrtc) -> str:
    if arch is None:
        # PTX for an older target still runs on a GPU that is newer than the compiler.
        own = int(on.target.removeprefix("sm_"))
        if usable := [each for each in compiler.architectures if each <= own]:
            return str(usable[-1])
        raise CompileError(
            f"{on} is {on.target}, but {compiler} starts at sm_{compiler.architectures[0]}. "
            f"Use CUDA 12's: {install_command('nvrtc-cu12')}."
        )
    if int(arch.rstrip("af")) not in compiler.architectures:
        known = ", ".join(f"sm_{each}" for each in compiler.architectures)
        raise ArgumentError(f"arch is sm_{arch}, which {compiler} does not know. Choose from {known}.")
    return arch


def _headers_in_memory(scan: includes.Scan, compiler: nvrtc.Nvrtc) -> dict[str, str]:
    # NVRTC prefers a header in memory to any file, so ours are left out where a file has the same name.
    missing = {
        name: body for name, body in standard_headers.RUNTIME_HEADERS.items() if name not in compiler.header_names
    }
    supplied = standard_headers.HEADERS | missing
    return {name: body for name, body in supplied.items() if name not in scan.candidates} | scan.transcoded()


def _pack(output: nvrtc.Output) -> bytes:
    return json.dumps([len(output.ptx), output.lowered]).encode() + b"\n" + output.ptx + output.cubin


def _unpack(stored: bytes) -> nvrtc.Output:
    header, _, code = stored.partition(b"\n")
    ptx_bytes, lowered = json.loads(header)
    return nvrtc.Output(code[:ptx_bytes], code[ptx_bytes:], lowered)
