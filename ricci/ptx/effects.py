"""Which parameters a kernel may write through, and whether it uses the module's variables.

It follows values backwards from each store. A pointer that is itself stored, or handed to unknown code, counts as
written, to be safe. A pointer that is loaded from an array is a raw address, and is not followed.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ricci.ptx import binary, variables
from ricci.ptx.image import Image
from ricci.ptx.parser import FUNCTION_ATTRIBUTE, LINE_DIRECTIVE, NAME
from ricci.ptx.text import without_comments
from ricci.ptx.variables import WORD

_FUNCTION = re.compile(
    rf"\.(?:entry|func)\b\s*{FUNCTION_ATTRIBUTE}(?:\(([^()]*)\)\s*)?({NAME})\s*"
    r"(?:\(([^()]*)\))?(?:[^{;()]|(?<=\"\");)*([{;])"
)
_LINE_DIRECTIVE = re.compile(rf"(?=[.@#])(?:{LINE_DIRECTIVE})", re.VERBOSE)
# Braces and labels, a guard, the opcode or directive, and the operands.
_STATEMENT = re.compile(
    rf"((?:[\s{{}}]+|{NAME}\s*:(?!:))*)(@\s*!?\s*{NAME}\s+)?([\w:]*(?:\s*\.[\w:]+)*)(.*)", re.DOTALL
)
_CALL = re.compile(rf"\s*(?:\(([^)]*)\)\s*,)?\s*({NAME})\s*(?:,\s*\(([^)]*)\))?")
_SMALL_MASK = re.compile(r",\s*(?:\d{1,6}|0[xX]0*[0-9a-fA-F]{1,5})U?\s*$")
_ONLY_READ = ("prefetch", "cp.async.bulk.prefetch", "applypriority", "fence", "createpolicy")
_WITHOUT_RESULT = ("nanosleep", "stackrestore", "bar.", "barrier.", "wgmma.")
_NEVER_A_POINTER = ("setp.", "set.", "rem.", "testp.", "isspacep.", "vote.", "popc.")
_LOCAL, _VARIABLES = "local memory", "the variables"


class Effects(NamedTuple):
    written: frozenset[int] | None  # the positions of parameters; None if any may be
    reads_variables: bool
    writes_variables: bool


class _Function(NamedTuple):
    results: list[str]
    parameters: list[str]
    body: tuple[int, int] | None


class Analysis:
    """The effects of one module's kernels. For machine code, it knows only whether there are variables."""

    def __init__(self, image: Image) -> None:
        self._code = without_comments(image.data.decode("ascii")) if image.format == "PTX" else ""
        found = list(variables.declared(self._code)) if self._code else binary.variables_in(image)
        self.variable_bytes = sum(each.nbytes for each in found or ())
        self.has_variables = found != []
        self._variables = {each.name for each in found or ()}
        self._are_constant = found is not None and all(each.is_constant for each in found)
        self._hold_addresses = any(each.starts_as_address for each in found or ())
        self._functions: dict[str, _Function] | None = None
        self._known: dict[str, Effects] = {}

    def of(self, kernel: str) -> Effects:
        if kernel not in self._known:
            self._known[kernel] = self._examine(kernel)
        return self._known[kernel]

    def _examine(self, kernel: str) -> Effects:
        if self._functions is None:
            self._functions = _index(self._code)
        if kernel not in self._functions:
            return Effects(None, self.has_variables, not self._are_constant)
        flow = _Flow(self._code, self._functions, self._variables, kernel)
        reached = flow.reaching_writes()
        reads = flow.names_variable or (flow.calls_unknown_code and self.has_variables)
        writes = _VARIABLES in reached or (reads and (self._hold_addresses or flow.calls_unknown_code))
        written = frozenset(at for at in range(len(self._functions[kernel].parameters)) if at in reached)
        return Effects(written, reads, writes and not (self._are_constant and not self._hold_addresses))


def _index(code: str) -> dict[str, _Function]:
    headers = list(_FUNCTION.finditer(code))
    functions: dict[str, _Function] = {}
    for header, end in zip(headers, [*(each.start() for each in headers[1:]), len(code)], strict=False):
        sections = code.find(".section", header.end(), end)
        body = (header.end(), end if sections < 0 else sections) if header[4] == "{" else None
        if body or header[2] not in functions:
            functions[header[2]] = _Function(WORD.findall(header[1] or ""), WORD.findall(header[3] or ""), body)
    return functions


class _Flow:
    """Where each value of a kernel, and of the functions that it calls, may come from.

    A node is a value. The kernel's parameters are the nodes 0, 1, ..., which stand for their addresses.
    """

    def __init__(self, code: str, functions: dict[str, _Function], variable_names: set[str], kernel: str) -> None:
        self.code, self.functions, self.variable_names, self.kernel = code, functions, variable_names, kernel
        self.copies: defaultdict[Hashable, list[Hashable]] = defaultdict(list)  # what each node is worked out from
        self.loads: defaultdict[Hashable, list[Hashable]] = defaultdict(list)  # the addresses that it is loaded from
        self.computed: set[Hashable] = set()  # the nodes that are more than a copy
        self.written: list[Hashable] = []
        # Tensor maps that the kernel makes: where each is, and the pointers in it.
        self.maps: list[tuple[list[Hashable], list[Hashable]]] = []
        self.map_stores: list[Hashable] = []  # the maps that it stores through
        self.names_variable = self.calls_unknown_code = False
        self.called = [kernel]
        self.seen = {kernel}
        for name in self.called:  # the list grows during the loop
            _Body(self, name).read()

    def reaching_writes(self) -> set[Hashable]:
        pointers = _closure([*self.written, *self._written_through_maps()], self.copies)
        holders = _closure((address for node in pointers for address in self.loads.get(node, ())), self.copies)
        return pointers | {node for node in holders if isinstance(node, int)}

    def _written_through_maps(self) -> list[Hashable]:
        if not self.maps:
            return []
        plain = {node: sources for node, sources in self.copies.items() if sources and node not in self.computed}
        stored, *made = (
            _closure(nodes, plain) - plain.keys() for nodes in (self.map_stores, *(at for at, _ in self.maps))
        )
        is_unclear = any(not isinstance(node, int) for node in stored.difference(*made))
        chosen = (pointers for (_, pointers), at in zip(self.maps, made, strict=True) if is_unclear or at & stored)
        return [pointer for pointers in chosen for pointer in pointers]


def _closure(starts: Iterable[Hashable], edges: dict[Hashable, list[Hashable]]) -> set[Hashable]:
    reached = set(starts)
    pending = list(reached)
    while pending:
        for source in edges.get(pending.pop(), ()):
            if source not in reached:
                reached.add(source)
                pending.append(source)
    return reached


class _Body:
    """Adds one function to a flow.

    Between labels each assignment is a node of its own, so that a register can be reused. At a label or a branch, the
    latest ones join the node that stands for all the register's values.
    """

    def __init__(self, flow: _Flow, name: str) -> None:
        self.flow, self.name, self.function = flow, name, flow.functions[name]
        self.latest: dict[str, Hashable] = {}
        self.unjoined: set[str] = set()
        self.draft: list[Hashable] = []  # the pointers put into tensor maps since one was last published
        self.is_published = False
        # The `.param` variables of each open block, since every call has its own under the same names.
        self.scopes: list[dict[str, Hashable]] = [{}]
        if name == flow.kernel:
            self.scopes[0] = {parameter: at for at, parameter in enumerate(self.function.parameters)}

    def read(self) -> None:
        start, end = self.function.body or (0, 0)
        for text in _LINE_DIRECTIVE.sub(" ", self.flow.code[start:end]).split(";"):
            before, guard, opcode, operands = _STATEMENT.match(text).groups("")  # type: ignore[union-attr]
            for mark in before.strip():
                if mark == "{":
                    self.scopes.append({})
                elif mark == "}" and len(self.scopes) > 1:
                    self.scopes.pop()
                elif mark == "}":
                    return self.join()
                elif mark == ":":
                    self.join()
                    self.latest.clear()
            self.statement("".join(opcode.split()), operands, bool(guard))
        return self.join()

    def statement(self, opcode: str, operands: str, is_guarded: bool) -> None:
        flow = self.flow
        if opcode.startswith("."):
            if opcode.startswith(".param") or (opcode.startswith(".reg") and len(self.scopes) > 1):
                self.declare(opcode, operands)
        elif opcode.startswith("call"):
            self.call(operands)
        elif opcode.startswith(("bra", "brx", "ret")):
            self.join()
        elif opcode.startswith(_WITHOUT_RESULT):
            pass
        elif "[" in operands:
            self.access(opcode, operands, is_guarded)
        else:
            results, rest = _first_operand(operands)
            is_offset = opcode.startswith(_NEVER_A_POINTER) or (opcode.startswith("and.") and _SMALL_MASK.search(rest))
            sources = self.nodes(rest)
            for node in self.assign(results, is_guarded):
                flow.copies[node] += () if is_offset else sources
                if not opcode.startswith(("mov.", "cvta.", "selp.")):
                    flow.computed.add(node)

    def declare(self, opcode: str, operands: str) -> None:
        for name in WORD.findall(operands):
            if "<" not in operands:
                self.scopes[-1][name] = object()
            elif opcode.startswith(".reg"):
                # Numbered registers that may hide others. Never treating them as overwritten keeps both values.
                self.scopes[-1]["<"] = True

    def access(self, opcode: str, operands: str, is_guarded: bool) -> None:
        flow = self.flow
        before, _, rest = operands.partition("[")
        inside, _, after = rest.partition("]")
        address = self.nodes(inside.partition(",")[0])
        if opcode.startswith(_ONLY_READ):
            return
        if opcode.startswith("tensormap."):
            self.edit_map(opcode, address, after)
        elif opcode.startswith(("st.param", "st.local")):
            for cell in address if opcode.startswith("st.param") else [_LOCAL]:
                flow.copies[cell] += self.nodes(after)
        elif not before.strip() or opcode.startswith(("atom.", "mbarrier.")):
            self.nodes(after)  # a copy's source may be a variable
            flow.written += address + self.nodes(re.sub(r"\[[^\]]*\]", "", after))
            flow.map_stores += address if ".tensor." in opcode and "," in inside else ()
            self.assign(before, is_guarded)
        else:
            for node in self.assign(before, is_guarded):
                self.load(node, opcode, address)

    def edit_map(self, opcode: str, address: list[Hashable], operands: str) -> None:
        """A map is edited where it lies, or drafted in shared memory and then published."""
        if ".global_address." in opcode:
            self.draft = [*([] if self.is_published else self.draft), *self.nodes(operands)]
            self.is_published = False
        if "cp_fenceproxy" in opcode or (".global_address." in opcode and ".shared" not in opcode):
            self.flow.maps.append((address, self.draft))
            self.is_published = "cp_fenceproxy" in opcode
        self.flow.written += address

    def load(self, node: Hashable, opcode: str, address: list[Hashable]) -> None:
        if ".param" in opcode:
            # A function's parameter is a copy of the argument. A kernel's is loaded from the node's address.
            self.flow.copies[node] += [each for each in address if not isinstance(each, int)]
            self.flow.loads[node] += address
        elif not any(space in opcode for space in (".global", ".const", ".shared")):
            self.flow.copies[node].append(_LOCAL)
            self.flow.loads[node] += address

    def call(self, operands: str) -> None:
        flow = self.flow
        results, name, arguments = match.groups("") if (match := _CALL.match(operands)) else ("", "", operands)
        callee = flow.functions.get(name)
        given = [self.nodes(each) for each in arguments.split(",")]
        if callee is None or callee.body is None:
            flow.calls_unknown_code |= callee is None  # a call through a pointer; a declared callee is the driver's own
            flow.written += [node for each in given for node in each]
            flow.written += [_LOCAL] if callee is None else []
            return
        if name not in flow.seen:
            flow.seen.add(name)
            flow.called.append(name)
        for parameter, nodes in zip(callee.parameters, given, strict=False):
            flow.copies[name, parameter] += nodes
        for node, result in zip(self.assign(results, True), callee.results, strict=False):
            flow.copies[node].append((name, result))

    def nodes(self, text: str) -> list[Hashable]:
        return [self.node(name) for name in WORD.findall(text)]

    def node(self, name: str) -> Hashable:
        for scope in reversed(self.scopes):
            if name in scope:
                return scope[name]
        if name in self.flow.variable_names:
            self.flow.names_variable = True
            return _VARIABLES
        return self.latest.get(name) or (self.name, name)

    def assign(self, text: str, is_guarded: bool) -> list[Hashable]:
        """The nodes of the registers that `text` names, as they are after this statement."""
        nodes = []
        for name in WORD.findall(text):
            earlier = node = self.node(name)
            if not any(name in scope for scope in self.scopes):
                node = self.latest[name] = object()
                self.unjoined.add(name)
                if is_guarded or "." in text or any("<" in scope for scope in self.scopes):  # `%v.x` is only a part
                    self.flow.copies[node].append(earlier)
            nodes.append(node)
        return nodes

    def join(self) -> None:
        for name in self.unjoined:
            self.flow.copies[self.name, name].append(self.latest[name])
        self.unjoined.clear()


def _first_operand(operands: str) -> tuple[str, str]:
    first, _, rest = operands.partition("}" if operands.lstrip().startswith("{") else ",")
    return first, rest
