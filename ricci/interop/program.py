"""`Program`: a source with everything that decides what it compiles to."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ricci._core.device.device import Device
from ricci.errors import ArgumentError, CompileError
from ricci.interop import cache, includes, nvrtc, standard_headers, variables
from ricci.interop.request import TEXT_NAME, Request
from ricci.ptx import binary, isa, parser, text
from ricci.ptx.image import Image

_DEBUG_OPTIONS = frozenset({"-G", "--device-debug", "-lineinfo", "--generate-line-info"})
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
        self.needs_cubin = not on.is_reference and (
            isa.newest_version(on._driver.version) < isa.newest_version(compiler.version)
        )
        scan = self._scan(compiler)
        self._fingerprint = scan.fingerprint
        texts = map(text.without_comments, (request.source, *scan.texts.values()))
        # Only for suggestions, so a name that this misses does no harm.
        self.kernel_names = list(dict.fromkeys(name for each in texts for name in _KERNEL.findall(each)))

    def build(self, expressions: Sequence[str] = ()) -> Build:
        """The code with these C++ names instantiated."""
        output = self._output(nvrtc.load(), list(expressions))
        if not output.ptx:
            raise CompileError(f"NVRTC made no PTX for {self.request.name}. Remove options such as -dlto.")
        ptx = output.ptx.decode("utf-8", "replace")
        image = parser.parse(ptx)
        if self.needs_cubin:
            # A cubin records only the parameters' sizes.
            image = dataclasses.replace(binary.read_cubin(output.cubin), entries=image.entries)
        return Build(image, output.lowered, variables.declared_in(ptx))

    def _output(self, compiler: nvrtc.Nvrtc, expressions: list[str]) -> nvrtc.Output:
        scan = self._scan(compiler)
        if scan.fingerprint != self._fingerprint:
            raise CompileError(
                f"The headers of {self.request.name} have changed or moved since it was compiled, so more code "
                "would not match the module. Call ricci.compile again."
            )
        source, name = self.request.source, self.request.name
        options, headers = self._options(compiler), _headers_in_memory(scan, compiler)
        if not scan.certain:
            return compiler.compile(source, name, options, headers, expressions)
        key = cache.key_of(
            compiler.identity, source, name, options, sorted(headers.items()), expressions, scan.fingerprint
        )
        if stored := cache.read(key):
            return _unpack(stored)
        with cache.turn(key):
            if stored := cache.read(key):
                return _unpack(stored)
            output = compiler.compile(source, name, options, headers, expressions)
            # If a header was saved meanwhile, nobody knows which version NVRTC read.
            if self._scan(compiler).fingerprint == scan.fingerprint:
                cache.write(key, _pack(output))
            return output

    def _scan(self, compiler: nvrtc.Nvrtc) -> includes.Scan:
        request = self.request
        return includes.Scan(
            request.source,
            os.curdir if request.name == TEXT_NAME else os.path.dirname(request.name),
            [each for each in request.directories if each not in compiler.header_directories],
            request.pre_includes,
            compiler.header_names.union(standard_headers.HEADERS),
        )

    def _options(self, compiler: nvrtc.Nvrtc) -> list[str]:
        request = self.request
        return [
            f"--gpu-architecture={'sm' if self.needs_cubin else 'compute'}_{self.arch}",
            *(["--generate-line-info"] if _DEBUG_OPTIONS.isdisjoint(request.options) else []),
            "--diag-suppress=47",  # CUDA's headers define the prelude's limits again
            *(f"--include-path={each}" for each in (*request.directories, *compiler.header_directories)),
            *(f"--pre-include={each}" for each in (standard_headers.PRELUDE_NAME, *request.pre_includes)),
            *request.options,
        ]


def _supported(arch: str | None, on: Device, compiler: nvrtc.Nvrtc) -> str:
    if arch is None:
        # PTX for an older target still runs on a GPU that is newer than the compiler.
        own = int(on.target.removeprefix("sm_"))
        if usable := [each for each in compiler.architectures if each <= own]:
            return str(usable[-1])
        raise CompileError(
            f"{on} is {on.target}, but {compiler} starts at sm_{compiler.architectures[0]}. "
            f"Use CUDA 12's: {nvrtc.install_command('nvrtc-cu12')}."
        )
    if int(arch.rstrip("af")) not in compiler.architectures:
        known = ", ".join(f"sm_{each}" for each in compiler.architectures)
        raise ArgumentError(f"arch is sm_{arch}, which {compiler} does not know. Choose from {known}.")
    return arch


def _headers_in_memory(scan: includes.Scan, compiler: nvrtc.Nvrtc) -> dict[str, str]:
    # NVRTC prefers these to any file, so each gives way to a real one here.
    missing = {
        name: body for name, body in standard_headers.RUNTIME_HEADERS.items() if name not in compiler.header_names
    }
    supplied = standard_headers.HEADERS | missing
    return {name: body for name, body in supplied.items() if name not in scan.meanings} | scan.transcoded()


def _pack(output: nvrtc.Output) -> bytes:
    return json.dumps([len(output.ptx), output.lowered]).encode() + b"\n" + output.ptx + output.cubin


def _unpack(stored: bytes) -> nvrtc.Output:
    header, _, code = stored.partition(b"\n")
    ptx_bytes, lowered = json.loads(header)
    return nvrtc.Output(code[:ptx_bytes], code[ptx_bytes:], lowered)
