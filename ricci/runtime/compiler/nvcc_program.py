"""`NvccProgram`: a source that nvcc compiles. Only its device code is kept."""

from __future__ import annotations

import contextlib
import json
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ricci._base import cache
from ricci._core.device.device import Device
from ricci._version import __version__
from ricci.errors import ArgumentError, CompileError
from ricci.ptx import source as sources
from ricci.runtime.compiler import dependencies, insertions, nvcc, outline, output
from ricci.runtime.compiler.base_program import BaseProgram, Job
from ricci.runtime.compiler.dependencies import Dependencies, Snapshot
from ricci.runtime.compiler.output import Output
from ricci.runtime.compiler.request import TEXT_NAME, Request

# Nearly every project's build passes these, and they only accept more code.
_LENIENT = ("--expt-relaxed-constexpr", "--extended-lambda")
_MACRO_OPTION = re.compile(r"-[DU].+")
_OUTPUT_OPTION = re.compile(r"(?:-o|--output-file|-c|--compile|--?cubin|--?fatbin|--?ptx|-E|--?run|-x)(?:[= ].*)?")
_OPTIONS_FILE = re.compile(r"-optf|--options-file|@")
_ENVIRONMENT = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "CPATH", "CPLUS_INCLUDE_PATH")
# A variable that starts as the address of a name expression, and so tells its symbol.
_NAME = "ricci_name_"
_NAME_VARIABLE = re.compile(rf"^[^\n;]*\b{_NAME}(\d+)\s*=\s*(?:generic\()?([\w$]+)\)?;\n".encode(), re.MULTILINE)


class NvccProgram(BaseProgram):
    def __init__(self, request: Request, archs: Sequence[str], on: Device, folder: str = "") -> None:
        for option in filter(_OUTPUT_OPTION.fullmatch, request.options):
            raise ArgumentError(f"options has {option!r}, but Ricci chooses what nvcc writes. Leave it out.")
        self._folder = folder or os.path.abspath(request.folder)
        self._dependencies: Dependencies | None = None
        super().__init__(request, archs, on)

    def compiler(self) -> nvcc.Nvcc:
        return nvcc.load()

    def _with_request(self, request: Request, on: Device) -> NvccProgram:
        return NvccProgram(request, self.archs, on, self._folder)  # the working directory may have changed

    def _headers(self) -> Snapshot:
        if self._dependencies is not None:
            return self._snapshot(self._dependencies)
        key = cache.key_of("headers", __version__, nvcc.load().identity, self.request, self.archs, self._context())
        if stored := cache.read(key):
            fingerprint, *listed = json.loads(stored)
            snapshot = self._snapshot(found := Dependencies(*listed))
        if not stored or snapshot.fingerprint != fingerprint:
            started = time.time_ns()
            snapshot = self._snapshot(found := self._find_dependencies())
            if snapshot.is_cacheable and not found.have_changed_since(started):
                cache.write(key, json.dumps([snapshot.fingerprint, *found]).encode())
        self._dependencies = found
        return snapshot

    def _context(self) -> list[str | None]:
        return [self._folder, *map(os.environ.get, _ENVIRONMENT)]

    def _snapshot(self, found: Dependencies) -> Snapshot:
        snapshot = Snapshot(found, [self._folder, *self.request.directories], nvcc.load().root, self._context())
        snapshot.is_cacheable &= not any(map(_OPTIONS_FILE.search, self.request.options))
        return snapshot

    def _find_dependencies(self) -> Dependencies:
        paths: dict[str, None] = {}
        with _new_folder() as folder:
            for arch in self.archs:
                job = Job(arch, self.request.options, (), "")
                self._compile_in(folder, job, "-E", self._inputs(folder, job))
                paths |= dict.fromkeys(dependencies.entered((folder / "out").read_bytes()))
        return dependencies.of([each for each in paths if not each.startswith(str(folder))], self.request.source)

    def _run(self, job: Job, headers: Snapshot) -> Output:
        with _new_folder() as folder:
            if job.makes_cubin:
                return self._assemble(folder, job)
            if job.for_types:
                with contextlib.suppress(CompileError):  # the whole source does too, only more slowly
                    return Output(self._compile_outline(folder, job), b"", {}, "")
            if job.insertions:
                return Output(self._compile_with_insertions(folder, job), b"", {}, "")
            log = self._compile_in(folder, job, "-ptx", self._inputs(folder, job))
            ptx = (folder / "out").read_bytes()
        symbols = {int(number): symbol.decode() for number, symbol in _NAME_VARIABLE.findall(ptx)}
        lowered = {each: symbols.get(at, "") for at, each in enumerate(job.expressions)}
        return Output(output.readable_by_ptxas(_NAME_VARIABLE.sub(b"", ptx)), b"", lowered, log)

    def _assemble(self, folder: Path, job: Job) -> Output:
        """Starts from the PTX, which is often in the cache."""
        compiled, _ = self._output(job._replace(makes_cubin=False))
        (folder / "in.ptx").write_bytes(compiled.ptx)
        options = [each for each in job.options if not _MACRO_OPTION.fullmatch(each)]
        log = self._call(["-cubin", f"-arch=sm_{job.arch}", *options, f"{folder}/in.ptx", "-o", f"{folder}/out"], job)
        return compiled._replace(cubin=(folder / "out").read_bytes(), log=f"{compiled.log}\n\n{log}".strip())

    def _compile_outline(self, folder: Path, job: Job) -> bytes:
        return self._compile_edited(folder, job, outline.without_bodies(self._preprocess(folder, job)))

    def _compile_with_insertions(self, folder: Path, job: Job) -> bytes:
        edited = insertions.into_preprocessed(self._preprocess(folder, job, "-fdirectives-only"), job.insertions)
        return self._compile_edited(folder, job, edited, *filter(_MACRO_OPTION.fullmatch, job.options))

    def _preprocess(self, folder: Path, job: Job, *options: str) -> bytes:
        """All that follows CUDA's own headers."""
        self._compile_in(folder, job, "-E", [*options, *self._inputs(folder, job)])
        return (folder / "out").read_bytes().partition(self._first_definition().encode())[2]

    def _compile_edited(self, folder: Path, job: Job, source: bytes, *options: str) -> bytes:
        (folder / "ricci_edited").write_bytes(source)
        inputs = ["-w", *options, "-include", f"{folder}/ricci_before", "-include", f"{folder}/ricci_edited"]
        self._compile_in(folder, job, "-ptx", inputs)
        return (folder / "out").read_bytes()

    def _first_definition(self) -> str:
        """nvcc names private symbols after its input's path and the first public definition.

        With this one, the null device as the input, and the source as a header, those names are the same in each
        compilation, and differ between sources.
        """
        return f"void ricci_unit_{cache.key_of(self.request.name, self.request.source)[:16]}() {{}}\n"

    def _inputs(self, folder: Path, job: Job) -> list[str]:
        """Writes what goes around the source, and returns the options under which the preprocessor reads it all."""
        request = self.request
        hiding = "#undef __CUDACC_DEBUG__\n" if job.hides_debugging else ""
        names = "".join(
            f'\nextern "C" {{ __device__ const volatile void* {_NAME}{at} = '
            f"(const volatile void*)&{each.removeprefix('&')}; }}"
            for at, each in enumerate(job.expressions)
        )
        (folder / "ricci_before").write_text(f"{hiding}#include <cuda_runtime.h>\n{self._first_definition()}")
        (folder / "ricci_after").write_text(f'#line 1 "<lookup>"\n{job.appendix}{names}\n', "utf-8")
        included = [f"{folder}/ricci_before", *request.pre_includes, request.name, f"{folder}/ricci_after"]
        searched = [part for each in request.directories for part in ("-I", each)]
        if not self._is_readable_in_place():
            literal = "".join(f"\\{byte:03o}" for byte in os.fsencode(request.name))
            (folder / "ricci_source").write_text(f'#line 1 "{literal}"\n{request.source}\n', "utf-8", "replace")
            included[-2], searched = f"{folder}/ricci_source", ["-iquote", self._folder, *searched]
        macros = filter(_MACRO_OPTION.fullmatch, job.options)
        return [*searched, *macros, *(part for each in included for part in ("-include", each))]

    def _compile_in(self, folder: Path, job: Job, phase: str, inputs: Sequence[str]) -> str:
        """Writes the file `out`, and returns the log."""
        # nvcc hands its arguments to a shell, and splits them at commas. The preprocessor reads this file itself.
        (folder / "options").write_bytes(b"\n".join(re.sub(rb"(\W)", rb"\\\1", os.fsencode(each)) for each in inputs))
        options = [each for each in (*_LENIENT, *job.options) if not _MACRO_OPTION.fullmatch(each)]
        target = [phase, f"-arch=compute_{job.arch}", "-Xcompiler", f'"@{folder}/options"']
        return self._call([*target, *options, "-x", "cu", os.devnull, "-o", f"{folder}/out"], job)

    def _is_readable_in_place(self) -> bool:
        """False for text, for a pipe, and for a file in UTF-16."""
        name = self.request.name
        if name == TEXT_NAME or not os.path.isfile(name):
            return False
        data = sources.read_file(name)
        return json.detect_encoding(data).startswith("utf-8") and b"\0" not in data

    def _call(self, arguments: Sequence[str], job: Job) -> str:
        compiler, name = nvcc.load(), self.request.name
        status, log = compiler.run(arguments)
        if status:
            log = log.replace(f'compilation of "{os.devnull}"', f'compilation of "{name}"')
            subject = f"{job.expressions[-1]} in {name}" if job.expressions else name
            raise CompileError(f"{subject} does not compile with {compiler}.{_remedy(log)}\n{output.excerpt(log)}", log)
        return log


@contextlib.contextmanager
def _new_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ricci-") as folder:
        yield Path(folder)


def _remedy(log: str) -> str:
    if "Failed to preprocess host compiler properties" in log or "unsupported GNU version" in log:
        return " nvcc needs a C++ compiler that it supports. Install g++, or name another with options=['-ccbin=PATH']."
    if re.search(r"^ptxas .* Parsing error", log, re.MULTILINE):
        return " Correct the inline PTX, or else take the double quote out of a file's path."
    if "null character(s) ignored" in log:
        return " A header is in UTF-16, which nvcc cannot read. Save it as UTF-8."
    if "cuda_cmake_macros.h: No such file" in log:
        return " These are the headers of a PyTorch without CUDA. Pass options=['-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE']."
    if missing := re.search(r"fatal error: (\S+): No such file", log):
        where = ""
        if missing[1].startswith(("torch/", "ATen/", "c10/")):
            where = " PyTorch's are in torch.utils.cpp_extension.include_paths()."
        elif missing[1] == "Python.h":
            where = " Python's is sysconfig.get_path('include')."
        elif library := re.match(r"cu(?:blas|sparse|solver|rand|fft)", missing[1]):
            where = f" It comes with the toolkit, or with `pip install nvidia-{library[0]}`."
        return f" Pass the directory of {missing[1]} in include=[...].{where}"
    return ""
