"""Calls NVRTC and nvJitLink. It imports nothing of Ricci, because `nvrtc_process` runs it as a script."""

import _thread
import ctypes
import marshal
import os
import sys
import time

SIZE_BYTES = 8  # of the length that precedes each reply
# The status, the log, the PTX, the cubin, and the symbol for each name expression.
Reply = tuple[int, bytes, bytes, bytes, list[bytes]]


class _Failed(Exception):
    """Its argument is NVRTC's status."""


def run(task: str, *arguments: object) -> Reply:
    return {"compile": _compile, "link": _link}[task](*arguments)  # type: ignore[operator, no-any-return]


def _compile(
    path: str, source: bytes, name: bytes, options: list[bytes], headers: dict[bytes, bytes], expressions: list[bytes]
) -> Reply:
    library, program = ctypes.CDLL(path), ctypes.c_void_p()

    def call(function: str, *arguments: object) -> None:
        if status := getattr(library, function)(*arguments):
            raise _Failed(status)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        if size.value:
            call(f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    def lowered(expression: bytes) -> bytes:
        symbol = ctypes.c_char_p()
        call("nvrtcGetLoweredName", program, expression, ctypes.byref(symbol))
        return symbol.value or b""

    try:
        contents = _strings(list(headers.values())), _strings(list(headers))
        call("nvrtcCreateProgram", ctypes.byref(program), source, name, len(headers), *contents)
        for expression in expressions:
            call("nvrtcAddNameExpression", program, expression)
        status = library.nvrtcCompileProgram(program, len(options), _strings(options))
        log = fetch("ProgramLog").rstrip(b"\0")
        if status:
            return status, log, b"", b"", []
        return 0, log, fetch("PTX").rstrip(b"\0"), fetch("CUBIN"), list(map(lowered, expressions))
    except _Failed as failure:
        return failure.args[0], b"", b"", b"", []
    finally:
        if program:
            library.nvrtcDestroyProgram(ctypes.byref(program))


def _link(path: str, options: list[bytes], inputs: list[tuple[int, bytes, bytes]]) -> Reply:
    """Each input has its type, its contents and its name."""
    library, linker = ctypes.CDLL(path), ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(library, f"nvJitLinkGet{what}Size")(linker, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        getattr(library, f"nvJitLinkGet{what}")(linker, buffer)
        return buffer.raw[: size.value]

    try:
        status = library.nvJitLinkCreate(ctypes.byref(linker), len(options), _strings(options))
        for kind, data, name in inputs:
            status = status or library.nvJitLinkAddData(linker, kind, data, ctypes.c_size_t(len(data)), name)
        status = status or library.nvJitLinkComplete(linker)
        log = fetch("ErrorLog").rstrip(b"\0") if linker else b""
        return status, log, b"", b"" if status else fetch("LinkedCubin"), []
    finally:
        if linker:
            library.nvJitLinkDestroy(ctypes.byref(linker))


def _strings(items: list[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(items))(*items)


def _load_builtins(path: str) -> None:
    """NVRTC opens this library by its name alone, which the loader does not find in a wheel."""
    folder = os.path.dirname(path)
    for name in os.listdir(folder):
        if name.startswith(("libnvrtc-builtins.so.", "nvrtc-builtins64")):
            ctypes.CDLL(os.path.join(folder, name))


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _serve() -> None:
    """Answers each request on stdin, until that is closed."""
    _thread.start_new_thread(_exit_with, (os.getppid(),))
    with open(os.dup(1), "wb") as replies, open(os.devnull, "wb") as nowhere:
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            directory, request = marshal.load(sys.stdin.buffer)
            if request[0] == "compile":
                _load_builtins(request[1])
            for descriptor in 1, 2:  # some options make NVRTC print, and nobody would read it
                os.dup2(nowhere.fileno(), descriptor)
            os.chdir(directory)
            reply = run(*request)
            os.chdir(os.sep)  # so that the folder can be unmounted
            data = marshal.dumps(reply)
            replies.writelines([len(data).to_bytes(SIZE_BYTES, "little"), data])
            replies.flush()


if __name__ == "__main__":
    _serve()
