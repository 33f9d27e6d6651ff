"""`Program`: a source that NVRTC compiles. Stored pickles name the classes of this module."""

from __future__ import annotations

import os

from ricci.runtime.compiler import includes, insertions, nvrtc, standard_headers
from ricci.runtime.compiler.base_program import BaseProgram, Job
from ricci.runtime.compiler.base_program import Build as Build
from ricci.runtime.compiler.output import Output


class Program(BaseProgram):
    def compiler(self) -> nvrtc.Nvrtc:
        return nvrtc.load()

    def _headers(self) -> includes.Scan:
        request, compiler = self.request, nvrtc.load()
        return includes.Scan(
            request.source,
            request.folder,
            [each for each in request.directories if each not in compiler.header_directories],
            request.pre_includes,
            compiler.header_names.union(standard_headers.HEADERS),
        )

    def _run(self, job: Job, headers: includes.Scan) -> Output:
        request, compiler = self.request, nvrtc.load()
        # NVRTC trims the spaces at the end of an option.
        directories = [each + os.sep if each != each.rstrip() else each for each in request.directories]
        options = [
            f"--gpu-architecture={'sm' if job.makes_cubin else 'compute'}_{job.arch}",
            "--diag-suppress=47",  # CUDA's headers define the prelude's limits again
            *(f"--include-path={each}" for each in (*directories, *compiler.header_directories)),
            *(f"--pre-include={each}" for each in (standard_headers.PRELUDE_NAME, *request.pre_includes)),
            *job.options,
            *([f"-D{standard_headers.HIDE_DEBUGGING}"] if job.hides_debugging else []),
        ]
        paths = {each.path for each in job.insertions} - {request.name}
        edited = {path: insertions.into_file(path, headers.texts[path], job.insertions) for path in paths}
        in_memory = _supplied_headers(headers, compiler) | headers.stand_ins(edited)
        source = insertions.into_file(request.name, request.source, job.insertions)
        return compiler.compile(source + job.appendix, request.name, options, in_memory, job.expressions)


def _supplied_headers(scan: includes.Scan, compiler: nvrtc.Nvrtc) -> dict[str, str]:
    # NVRTC prefers a header in memory to any file, so ours are left out where a file has the same name.
    missing = {
        name: body for name, body in standard_headers.RUNTIME_HEADERS.items() if name not in compiler.header_names
    }
    supplied = standard_headers.HEADERS | missing
    return {name: body for name, body in supplied.items() if name not in scan.candidates}
