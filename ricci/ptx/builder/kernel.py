"""`Builder`: one kernel, written an instruction at a time."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ricci.errors import ArgumentError
from ricci.ptx import isa
from ricci.ptx.builder.forms import form_of, spell
from ricci.ptx.builder.requirements import OLDEST_TARGET, requirement, supports
from ricci.ptx.builder.values import TYPES, Label, Operand, Register, Symbol, Type, float_bits, type_named

_IDENTIFIER = re.compile(r"[A-Za-z]\w*|_\w+", re.ASCII)
# Names of special registers, and those that unnamed registers get.
_RESERVED = re.compile(r"n?(tid|ctaid|warpid|smid|clusterid)|laneid|gridid|clock|globaltimer|lanemask_.*|[a-z]+\d+")
_SPECIALS = {
    **{f"{name}.{axis}": "u32" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"},
    **{"laneid": "u32", "smid": "u32", "gridid": "u64", "clock64": "u64", "globaltimer": "u64"},
}
_WIDTH_LETTERS = {1: "", 8: "c", 16: "h", 32: "", 64: "d"}


class Builder:
    """Collects a kernel, and gives it the lowest ISA version that it needs.

    Parameters
    ----------
    name : str
    target : str, optional
        Instructions that this target lacks are refused. By default it is the oldest that has all those used.
    threads : int, optional
        Fixes the size of a block.
    resident_blocks : int, optional
        Limits registers so that this many blocks of `threads` fit on an SM.
    """

    def __init__(
        self, name: str, target: str | None = None, threads: int | None = None, resident_blocks: int | None = None
    ) -> None:
        if target is not None and (
            not target.startswith("sm_") or not isa.minimum_version(target) or not supports(target, OLDEST_TARGET)
        ):
            raise ArgumentError(f"{target!r} is not a known target. Use {OLDEST_TARGET} or newer, such as 'sm_90'.")
        self._taken: set[str] = set()
        self._uses: Counter[str] = Counter()
        self.name = self._unique(name)
        self.target = target or OLDEST_TARGET
        self._target_is_fixed = target is not None
        self._directives = [f".reqntid {threads}"] if threads else []
        self._directives += [f".minnctapersm {resident_blocks}"] if resident_blocks else []
        self._opcodes: set[str] = set()
        self._variables: list[str] = []
        self._parameters: list[str] = []
        self._named: dict[str, list[str]] = {}
        self._unnamed: Counter[str] = Counter()
        self._unplaced: set[Label] = set()
        self._lines: list[str] = []
        self._depth = 1

    @property
    def version(self) -> isa.Version:
        return max((isa.minimum_version(self.target) or (0, 0), *(requirement(each).version for each in self._opcodes)))

    def parameter(self, name: str, type: str) -> Symbol:
        symbol = Symbol(self._unique(name))
        self._parameters.append(f".param .{type_named(type).declared} {symbol.text}")
        return symbol

    def struct_parameter(self, name: str, nbytes: int, align: int) -> Symbol:
        symbol = Symbol(self._unique(name))
        self._parameters.append(f".param .align {align} .b8 {symbol.text}[{nbytes}]")
        return symbol

    def shared(self, name: str, nbytes: int | None, align: int = 16) -> Symbol:
        """Shared memory. With no size, it is the launch's dynamic shared memory."""
        return self._variable(".extern .shared" if nbytes is None else ".shared", name, nbytes, align)

    def global_variable(self, name: str, nbytes: int, align: int = 16) -> Symbol:
        """Device memory that starts as zeros and lasts as long as the module."""
        return self._variable(".global", name, nbytes, align)

    def register(self, type: str, name: str | None = None) -> Register:
        held = type_named(type)
        if name is not None:
            text = "%" + self._unique(f"{name}_" if _RESERVED.fullmatch(name) else name, "%")
            self._named.setdefault(held.declared, []).append(text)
            return Register(text, held)
        number = self._unnamed[held.declared]
        self._unnamed[held.declared] += 1
        return Register(f"{_prefix(TYPES[held.declared])}{number}", held)

    def emit(self, opcode: str, *operands: Operand, when: Register | None = None) -> None:
        """An instruction with all its operands, results first. `when` predicates it."""
        if when is not None and not (isinstance(when, Register) and when.type.kind == "p"):
            raise ArgumentError(f"{opcode}: a condition must be a predicate register. Make one with setp.")
        text = spell(opcode, operands)
        if opcode not in self._opcodes:
            self._admit(opcode)
        self._write(text if when is None else f"@{when.text} {text}")

    def compute(self, opcode: str, *sources: Operand, name: str | None = None) -> Register:
        """An instruction whose result goes to a new register."""
        results = form_of(opcode).results
        if not results or results[0].length > 1:
            raise ArgumentError(f"{opcode} does not give one register. Make its results first, and use emit().")
        type = results[0].type
        result = self.register(f"{type.kind}32" if type.bits == 8 else type.name, name)
        self.emit(opcode, result, *sources)
        return result

    def constant(self, type: str, value: float, name: str | None = None) -> Register:
        held, result = type_named(type), self.register(type, name)
        self.emit(f"mov.{held.declared}", result, value if held.declared == type else float_bits(value, held))
        return result

    def special(self, which: str, name: str | None = None) -> Register:
        """The value of a special register, such as `tid.x`."""
        if which not in _SPECIALS:
            raise ArgumentError(f"{which!r} is not a known special register. Use one of {', '.join(_SPECIALS)}.")
        return self.compute(f"mov.{_SPECIALS[which]}", Register(f"%{which}", TYPES[_SPECIALS[which]]), name=name)

    def comment(self, text: str) -> None:
        self._lines.append("")
        # The driver refuses PTX that is not ASCII, even in a comment.
        for line in text.encode("ascii", "backslashreplace").decode().splitlines():
            self._write(f"// {line}")

    def label(self, name: str) -> Label:
        """A branch target, which `place` must later put somewhere."""
        label = Label(self._unique(name.upper()))
        self._unplaced.add(label)
        return label

    def place(self, label: Label) -> None:
        if label not in self._unplaced:
            raise ArgumentError(f"{label.text} is placed already, or is another kernel's. Make a new label.")
        self._unplaced.remove(label)
        self._lines.append("    " * (self._depth - 1) + f"{label.text}:")

    @contextmanager
    def if_(self, condition: Register) -> Iterator[None]:
        """For an else, follow it with `if_(~condition)`."""
        end = self.label("end_if")
        self.emit("bra", end, when=~condition)
        with self._indented():
            yield
        self.place(end)

    @contextmanager
    def loop(self, name: str = "loop", unroll: bool = False) -> Iterator[Label]:
        """Repeats until a branch to the label that it yields. `unroll` lets ptxas unroll it."""
        start, end = self.label(name), self.label(f"end_{name}")
        self.place(start)
        with self._indented():
            if not unroll:
                self._write('.pragma "nounroll";')
            yield end
            self.emit("bra", start)
        self.place(end)

    @contextmanager
    def for_(
        self, type: str, start: Register | int, stop: Register | int, step: Register | int = 1, unroll: bool = False
    ) -> Iterator[Register]:
        """Counts upwards like `range`, and yields the counter."""
        index = self.compute(f"mov.{type}", start, name="index")
        with self.loop("for", unroll) as end:
            self.emit("bra", end, when=self.compute(f"setp.ge.{type}", index, stop))
            yield index
            self.emit(f"add.{type}", index, index, step)

    def text(self) -> str:
        """The whole module."""
        return module_of([self], self.target)

    def _entry(self) -> str:
        if self._unplaced:
            missing = ", ".join(sorted(label.text for label in self._unplaced))
            raise ArgumentError(f"{self.name} has labels that are nowhere: {missing}. Call place() for each.")
        registers = [f".{type} {_prefix(TYPES[type])}<{count}>" for type, count in self._unnamed.items()]
        for type, names in self._named.items():
            registers += [f".{type} {', '.join(names[first : first + 8])}" for first in range(0, len(names), 8)]
        parameters = ",".join(f"\n    {each}" for each in self._parameters)
        entry = [f".visible .entry {self.name}({parameters})", *self._directives, "{"]
        declarations = [f"    .reg {each};" for each in registers]
        return "\n".join([*entry, *declarations, "", *self._lines, "    ret;", "}\n"])

    def _admit(self, opcode: str) -> None:
        needed = requirement(opcode).target
        if not supports(self.target, needed):
            if self._target_is_fixed or not supports(needed, self.target):
                newer = "" if needed.endswith("a") else " or newer"
                raise ArgumentError(
                    f"{opcode} needs {needed}{newer}, but {self.name} is for {self.target}. "
                    "Change the target, or use another instruction."
                )
            self.target = needed
        self._opcodes.add(opcode)

    def _variable(self, space: str, name: str, nbytes: int | None, align: int) -> Symbol:
        symbol = Symbol(self._unique(name))
        self._variables.append(f"{space} .align {align} .b8 {symbol.text}[{'' if nbytes is None else nbytes}];")
        return symbol

    def _unique(self, name: str, sigil: str = "") -> str:
        if not _IDENTIFIER.fullmatch(name):
            raise ArgumentError(f"{name!r} is not a PTX name. Use ASCII letters, digits and _, a letter first.")
        candidate = name
        while sigil + candidate in self._taken:
            self._uses[sigil + name] += 1
            candidate = f"{name}_{self._uses[sigil + name]}"
        self._taken.add(sigil + candidate)
        return candidate

    def _write(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    @contextmanager
    def _indented(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1


def module_of(kernels: Sequence[Builder], target: str) -> str:
    """One module, in which variables that are declared alike are the same."""
    version = max((each.version for each in kernels), default=isa.minimum_version(target) or (0, 0))
    header = f".version {isa.dotted(version)}\n.target {target}\n.address_size 64\n"
    variables = dict.fromkeys(variable for each in kernels for variable in each._variables)
    return "\n".join([header, *variables, *(each._entry() for each in kernels)])


def _prefix(type: Type) -> str:
    return f"%{type.kind}{_WIDTH_LETTERS[type.bits]}"
