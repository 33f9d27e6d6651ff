"""`BaseProgram`: a source with everything that decides what it compiles to, whichever compiler that takes."""

from __future__ import annotations

import abc
import dataclasses
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ricci._base import cache, cache_lock
from ricci._base.wording import install_command
from ricci._core.device.device import Device
from ricci._version import __version__
from ricci.errors import ArgumentError, CompileError
from ricci.ptx import binary, compatibility, isa, linking, parser, text
from ricci.ptx.image import Entry, Image
from ricci.runtime import typed_entries
from ricci.runtime.compiler import declarations, defaults, dwarf, source_types, variables
from ricci.runtime.compiler.declarations import Declared
from ricci.runtime.compiler.insertions import Insertion
from ricci.runtime.compiler.output import Output
from ricci.runtime.compiler.request import Request

_DEBUG_OPTIONS = frozenset({"-G", "--device-debug", "-lineinfo", "--generate-line-info"})
# Options that would keep the types out of the debug information. Some take their value as the next option.
_OPTIMIZATION = re.compile(r"--?(?:dopt|Ofast-compile|Ofc|lineinfo|generate-line-info|G|device-debug)(=.*| .*)?")
_IS_RELOCATABLE = re.compile(r"(?:-rdc|--relocatable-device-code)[= ]true|-dc|--device-c")
_KERNEL = re.compile(r"\b__global__\b[^;{}]*?\b(?!__)(\w+)\s*\(")
# A dtype may name one of these as a template's argument, though the source has no need of its header.
_TYPE_HEADERS = {
    "__half": "cuda_fp16.h",
    "__nv_bfloat16": "cuda_bf16.h",
    "__nv_fp8_": "cuda_fp8.h",
    "cuda::std::complex": "cuda/std/complex",
}


class Build(NamedTuple):
    """Pickles hold these, so a new field needs a default."""

    image: Image
    lowered: dict[str, str]  # the symbol for each name expression
    variables: dict[str, variables.Variable]
    machine_code: Image | None = None
    log: str = ""


class Job(NamedTuple):
    """One run of the compiler."""

    arch: str
    options: tuple[str, ...]
    expressions: tuple[str, ...]  # the C++ names to instantiate
    appendix: str  # source that follows the user's
    makes_cubin: bool = False
    for_types: bool = False  # only its debug information is read
    hides_debugging: bool = False  # only Ricci asked for -G, so the source must not see it
    insertions: tuple[Insertion, ...] = ()  # with these, only the variables of its PTX are read


class Compiler(Protocol):
    version: isa.Version
    architectures: list[int]
    identity: Any  # whatever changes when the compiler does


class Headers(Protocol):
    """The files that a compilation reads, as they are at one moment."""

    is_cacheable: bool  # whether the result depends on nothing else

    @property
    def fingerprint(self) -> str: ...

    def containing(self, word: str) -> Mapping[str, str]:
        """The text of each that has this word, by path."""


class BaseProgram(abc.ABC):
    # Old pickles lack these.
    archs: tuple[str, ...] = ()  # all that were asked for, of which `arch` suits the device
    lone_names: Collection[str] = ()  # of the kernels that are declared once, and so need no namespace

    def __init__(self, request: Request, archs: Sequence[str], on: Device) -> None:
        compiler = self.compiler()
        self.request = request
        self.archs = _supported(archs, on, compiler)
        self.arch = best_arch(self.archs, on)
        self.needs_cubin = on._driver.runs_machine_code and (
            isa.newest_version(on._driver.version) < isa.newest_version(compiler.version)
        )
        headers = self._headers()
        self._fingerprint = headers.fingerprint
        texts = map(text.without_comments, self._texts(headers, "__global__").values())
        # Only for suggestions and shortcuts, so a name that this misses does no harm.
        counts = Counter(name for each in texts for name in _KERNEL.findall(each))
        self.kernel_names = list(counts)
        self.lone_names = {name for name, count in counts.items() if count == 1}

    @abc.abstractmethod
    def compiler(self) -> Compiler: ...

    @abc.abstractmethod
    def _headers(self) -> Headers: ...

    @abc.abstractmethod
    def _run(self, job: Job, headers: Any) -> Output:
        """`headers` is what `_headers` gave."""

    @property
    def is_relocatable(self) -> bool:
        return any(map(_IS_RELOCATABLE.fullmatch, self.request.options))

    def relocatable(self, on: Device) -> BaseProgram:
        """The same source, compiled so that other code can use its functions and variables."""
        if self.is_relocatable:
            return self
        self._unchanged_headers()
        request = self.request._replace(options=(*self.request.options, "-rdc=true"))
        return self._with_request(request, on)

    def _with_request(self, request: Request, on: Device) -> BaseProgram:
        return type(self)(request, self.archs or [self.arch], on)

    def build(
        self,
        expressions: Sequence[str] = (),
        known: Mapping[str, Entry] | None = None,
        *,
        arch: str | None = None,
        with_cubin: bool | None = None,
    ) -> Build:
        """The code with these C++ names instantiated. `known` has the entries of earlier builds for this target."""
        options = self.request.options
        named = " ".join(expressions)
        job = Job(
            arch or self.arch,
            ("--generate-line-info", *options) if _DEBUG_OPTIONS.isdisjoint(options) else options,
            tuple(expressions),
            "".join(f"\n#include <{header}>" for name, header in _TYPE_HEADERS.items() if name in named),
            # A relocatable cubin is for a linker, and must not take the place of PTX that the driver can load.
            self.needs_cubin if with_cubin is None else with_cubin and not self.is_relocatable,
        )
        try:
            output, declared = self._output(job)
        except CompileError as error:
            if not (job.makes_cubin and "Unresolved extern" in error.log):
                raise
            unlinked = self.build(expressions, known, arch=arch, with_cubin=False)
            if not (missing := linking.missing(unlinked.image)):
                raise
            if with_cubin:
                raise linking.missing_error(missing, self.request.name) from None
            return unlinked  # which ricci.link can complete
        ptx = output.ptx.decode("utf-8", "replace")
        image, known = parser.parse(ptx), known or {}
        entries = image.entries or {}
        new = {symbol: entry for symbol, entry in entries.items() if symbol not in known}
        typed = {**known, **self._typed(job._replace(makes_cubin=False), new, declared)}
        return Build(
            dataclasses.replace(image, entries={symbol: typed[symbol] for symbol in entries}),
            output.lowered,
            variables.declared_in(ptx),
            binary.read_cubin(output.cubin) if job.makes_cubin else None,
            output.log,
        )

    def _output(self, job: Job) -> tuple[Output, dict[str, Declared]]:
        return _unpack(self._cached("build", job, lambda headers: self._compile(job, headers)))

    def _compile(self, job: Job, headers: Headers) -> bytes:
        output = self._run(job, headers)
        if not output.ptx:
            raise CompileError(f"{self.compiler()} made no PTX for {self.request.name}. Remove options such as -dlto.")
        image = parser.parse(output.ptx.decode("utf-8", "replace"))
        return _pack(output, declarations.find(image, lambda word: self._texts(headers, word)))

    def _texts(self, headers: Headers, word: str) -> dict[str, str]:
        """The source and the headers that have this word."""
        own = {self.request.name: self.request.source} if word in self.request.source else {}
        return {**headers.containing(word), **own}

    def _typed(self, job: Job, entries: dict[str, Entry], declared: Mapping[str, Declared]) -> dict[str, Entry]:
        """The entries, with all that the source says of their parameters."""
        wanted = {
            symbol: entry
            for symbol, entry in entries.items()
            if entry.parameters and (symbol not in declared or source_types.are_needed(entry))
        }
        learned, failure = self._debug_types(job, wanted) if wanted else ({}, "")
        typed = {
            symbol: source_types.attach(entry, learned.get(symbol), declared.get(symbol), failure)
            for symbol, entry in entries.items()
        }
        if defaults.are_possible(typed, declared):
            answers = self._cached(
                "defaults", (job, sorted(typed)), lambda headers: self._evaluate(job, typed, declared, headers)
            )
            typed = defaults.attach(typed, json.loads(answers))
        return dict(typed)

    def _debug_types(self, job: Job, wanted: dict[str, Entry]) -> tuple[dict[str, typed_entries.Described], str]:
        """What the debug information says, and the reason to give for a kernel that it leaves out."""
        is_debug = "-G" in job.options or "--device-debug" in job.options
        job = job._replace(options=_for_debugging(job.options), for_types=True, hides_debugging=not is_debug)

        def ask(job: Job) -> dict[str, typed_entries.Described]:
            def make(headers: Headers) -> bytes:
                found = source_types.read(self._run(job, headers).ptx.decode("utf-8", "replace"), wanted)
                return json.dumps({symbol: typed_entries.to_json(each) for symbol, each in found.items()}).encode()

            stored = json.loads(self._cached("parameters", (job, sorted(wanted)), make))
            return {symbol: typed_entries.from_json(each) for symbol, each in stored.items()}

        learned: dict[str, typed_entries.Described] = {}
        try:
            learned = ask(job)
            if probes := "".join(source_types.probe(symbol) for symbol in wanted if symbol not in learned):
                learned |= ask(job._replace(appendix=job.appendix + probes))
        except CompileError as error:
            return learned, f"Ricci learns them by compiling with -G, and then {error}"
        except dwarf.Unreadable as error:
            return learned, f"The debug information of {self.compiler()} cannot be read, as {error}."
        return learned, f"The debug information of {self.compiler()} does not have them."

    def _evaluate(
        self,
        job: Job,
        typed: Mapping[str, typed_entries.TypedEntry],
        declared: Mapping[str, Declared],
        headers: Headers,
    ) -> bytes:
        def run(insertions: Sequence[Insertion], appendix: str) -> str:
            edited = job._replace(
                options=(*job.options, "-w"), appendix=job.appendix + appendix, insertions=tuple(insertions)
            )
            return self._run(edited, headers).ptx.decode("utf-8", "replace")

        questions = defaults.questions(typed, declared, lambda word: self._texts(headers, word))
        return json.dumps(defaults.evaluate(questions, run)).encode()

    def _unchanged_headers(self) -> Headers:
        headers = self._headers()
        if headers.fingerprint != self._fingerprint:
            raise CompileError(
                f"{self.request.name} or its headers have changed or moved since it was compiled, so more code "
                "would not match the module. Call ricci.compile again."
            )
        return headers

    def _cached(self, purpose: str, inputs: object, make: Callable[[Headers], bytes]) -> bytes:
        headers = self._unchanged_headers()
        if not headers.is_cacheable:
            return make(headers)
        key = cache.key_of(purpose, __version__, self.compiler().identity, self.request, inputs, headers.fingerprint)
        if stored := cache.read(key):
            return stored
        with cache_lock.held(key):
            if stored := cache.read(key):
                return stored
            result = make(headers)
            # If a header was saved meanwhile, nobody knows which version the compiler read.
            if self._headers().fingerprint == headers.fingerprint:
                cache.write(key, result)
            return result


def best_arch(archs: Sequence[str], on: Device) -> str:
    """The newest that the device can run, or else the first."""
    return archs[compatibility.best_target([f"sm_{each}" for each in archs], on.compute_capability)]


def _for_debugging(options: Sequence[str]) -> tuple[str, ...]:
    """Options under which the same source is compiled with full debug information."""
    kept, remaining = [], iter(options)
    for option in remaining:
        if not (match := _OPTIMIZATION.fullmatch(option)):
            kept.append(option)
        elif not match[1] and option not in _DEBUG_OPTIONS:
            next(remaining, None)
    return *kept, "-G"


def _supported(archs: Sequence[str], on: Device, compiler: Compiler) -> tuple[str, ...]:
    if not archs:
        # PTX for an older target still runs on a GPU that is newer than the compiler.
        own = int(on.target.removeprefix("sm_"))
        if usable := [each for each in compiler.architectures if each <= own]:
            return (str(usable[-1]),)
        raise CompileError(
            f"{on} is {on.target}, but {compiler} starts at sm_{compiler.architectures[0]}. "
            f"Use CUDA 12's toolkit, or its NVRTC: {install_command('nvrtc-cu12')}."
        )
    for arch in archs:
        if int(arch.rstrip("af")) not in compiler.architectures:
            known = ", ".join(f"sm_{each}" for each in compiler.architectures)
            raise ArgumentError(f"arch is sm_{arch}, which {compiler} does not know. Choose from {known}.")
    return tuple(archs)


def _pack(output: Output, declared: Mapping[str, Declared]) -> bytes:
    header = json.dumps([len(output.ptx), output.lowered, output.log, declared])
    return header.encode() + b"\n" + output.ptx + output.cubin


def _unpack(stored: bytes) -> tuple[Output, dict[str, Declared]]:
    header, _, code = stored.partition(b"\n")
    ptx_bytes, lowered, log, declared = json.loads(header)
    output = Output(code[:ptx_bytes], code[ptx_bytes:], lowered, log)
    return output, {symbol: Declared.from_json(*each) for symbol, each in declared.items()}
