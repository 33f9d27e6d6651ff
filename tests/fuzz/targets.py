"""What the fuzzer and the property tests feed. Each target takes any input, and raises only if Ricci is wrong."""

import contextlib
import re
import signal
from pathlib import Path

import numpy as np

import ricci
from ricci._base.encoding import decode
from ricci.errors import OutOfRange
from ricci.lang.calls import calling
from ricci.lang.checker import calls, program
from ricci.lang.checker.dims import Kind, Size
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.checker.types import Shape, Tensor, Tuple, substituted
from ricci.lang.frontend.source import File
from ricci.lang.ir.evaluate import Interpreter
from ricci.lang.ir.specialize import flattened, tree_of
from ricci.ptx import demangling, source, text
from ricci.runtime import cpp_types, cutile, cutile_symbols, param_types, signature

TESTS = Path(__file__).parents[1]
SMALL_PTX = [path for path in sorted(TESTS.glob("data/corpus/*.ptx")) if path.stat().st_size < 32_000]
SMALL_PTX.append(TESTS.parent / "examples/saxpy.ptx")

_PLAINLY = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"[^"\n]*"', re.DOTALL)
_TOKEN = re.compile(r"[\w$%]+|\s+|.")
_EDGES = ["0", "1", "-1", "3", "31", "32", "33", "64", "255", "65536", "2147483647", "4294967295", "0x8000000000000000"]


def read_code(data):
    with contextlib.suppress(ricci.PtxError):
        for entry in (source.read(data)[0].entries or {}).values():
            assert len(param_types.resolve(entry, None)) == len(entry.parameters)


def strip_comments(data):
    """The quick way agrees with the plain one."""
    code = data.decode("latin-1")
    plain = _PLAINLY.sub(lambda found: '""' if found[0][0] == '"' else "\n" * found[0].count("\n") or " ", code)
    assert text.without_comments(code) == plain


def read_signature(data):
    written = data.decode("utf-8", "replace")
    with contextlib.suppress(ricci.ArgumentError):
        params = signature.parse(written)
        assert signature.parse(", ".join(map(str, params))) == params
    with contextlib.suppress(ricci.ArgumentError):
        cutile._parse(written)


def read_symbol(data):
    symbol = data.decode("latin-1")
    assert demangling.readable(symbol) is not None
    assert all(param is None or param.size > 0 for param in cpp_types.from_symbol(symbol) or ())
    with contextlib.suppress(ricci.ArgumentError):
        cutile_symbols.read(symbol)


class _Endless(BaseException):
    pass


def _stop(*_):
    raise _Endless


def run_code(data):
    """Loads PTX on the reference device, and runs a kernel with one array for every address."""
    with ricci.device("cpu"), contextlib.suppress(ricci.RicciError), ricci.load(data) as module:
        memory = ricci.zeros(1 << 16, "uint8")
        for name in module.kernels[len(data) % max(len(module.kernels), 1) :][:1]:
            sizes = [param.size for param in module[name].params]
            kernel = module.kernel(name, ", ".join(f"bytes[{size}]" for size in sizes))
            values = [(memory.ptr if size == 8 else 3).to_bytes(size, "little") for size in sizes]
            launcher = kernel.configure(2, kernel._entry.required_block or 64, shared=16384)
            kernel._function()
            before = signal.signal(signal.SIGVTALRM, _stop)
            try:
                with contextlib.suppress(_Endless):
                    try:
                        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
                        launcher(*values)
                    finally:
                        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            finally:
                signal.signal(signal.SIGVTALRM, before)


def run_program(data):
    """Checks a program in the language, and runs its functions on zeros. What passes the checker must run."""
    with contextlib.suppress(ricci.CompileError):
        for item in program.check(File("fuzzed", decode(data), TESTS / "nowhere")).maps[0].values():
            choices = {Kind.DIMENSION: Size.of(2), Kind.ELEMENT: "f32", Kind.SHAPE: Shape(None, (Size.of(3),))}
            bindings = {each: choices.get(each.kind, Tuple((Tensor("bf16"),))) for each in item.generics.values()}
            if item.definition.keyword != "fn":
                continue
            compiled = calling.compiled(item, bindings)
            if any(node.size > 10_000 for node in compiled.nodes):
                continue
            zeros = [np.zeros(node.shape, DTYPES[node.dtype].held_as) for node in compiled.inputs]
            with contextlib.suppress(OutOfRange):
                got = [(each.dtype, each.shape) for each in Interpreter(compiled).run(zeros)]
                declared = tree_of(
                    substituted(item.type, bindings), lambda _, element, shape: [DTYPES[element].held_as, shape]
                )
                assert got == [tuple(each) for each in flattened(declared)]


def mutated_program(code, chooser):
    """With a word or two replaced, mostly by one of its kind."""
    words = re.findall(r"\d+\.\d+|\w+|->|\.\.|[<>=!]=|\S|\n", re.sub("//.*", "", code))
    for at in chooser.choices(range(len(words)), k=chooser.randint(1, 2)) if words else ():
        alike = [
            word
            for word in words
            if (word.isidentifier(), word.isupper()) == (words[at].isidentifier(), words[at].isupper())
        ]
        other = chooser.choice([*words, *calls.NAMES, *_EDGES])
        words[at] = chooser.choice(["", other, f"{other} {words[at]}", *[chooser.choice(alike)] * 5])
    return " ".join(words)


def mutated(ptx, chooser):
    """With a few tokens swapped for others of their kind, which mostly still parses and so reaches the engine."""
    tokens = _TOKEN.findall(text.without_comments(ptx))
    words = [at for at, token in enumerate(tokens) if not token.isspace()]
    for at in chooser.choices(words, k=chooser.randint(1, 3)) if words else ():
        old = tokens[at]
        if old[:1].isdigit():
            tokens[at] = chooser.choice(_EDGES)
        else:
            alike = [tokens[each] for each in words if tokens[each][:2] == old[:2] or tokens[each - 1] == "."]
            tokens[at] = chooser.choice([*alike, ""])
    return "".join(tokens)


SEEDS = {
    read_code: [*(path.read_bytes() for path in SMALL_PTX), (TESTS / "data/foreign/cutile_sm90.cubin").read_bytes()],
    strip_comments: [b'a // b "c\n"d // e" /* f\n" */ g / "h'],
    read_signature: [b"f32 a, const bf16* x, bytes[24] s, tensormap m, void const* p", b"array<f32, 2, i64> x, i32 n"],
    read_symbol: [b"_ZN3ops4normIfLi256EEEvPKT_PS1_j", b"_Z1kP6float4PK6__halfS1_", b"add_Kt1_A1f32_1t1_p16_I16"],
    run_program: [
        *(path.read_bytes() for path in sorted(TESTS.parent.glob("examples/*.ri"))),
        *(TESTS.parent / "ricci/lang/prelude.ri").read_bytes().split(b"\n\n"),
        *re.findall(rb"(?s)```rust(.*?)```", (TESTS.parent / "docs/guide/language.md").read_bytes()),
    ],
    run_code: [path.read_bytes() for path in SMALL_PTX],
}
