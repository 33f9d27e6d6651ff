"""Checks a file with all that it imports: declarations first, then bodies, then what follows from the calls."""

from __future__ import annotations

import contextlib
import functools
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from pathlib import Path

from ricci.lang.checker import inference, transforms, types
from ricci.lang.checker.checked import Item, Parameter, Step
from ricci.lang.checker.context import Value
from ricci.lang.checker.dims import Kind, Size, Variable
from ricci.lang.checker.expressions import Checker
from ricci.lang.frontend import limits, parser, source, syntax
from ricci.lang.frontend.diagnostics import AlreadyReported, Problem, ProgramError, TooLarge, too_many_operations
from ricci.lang.frontend.source import File, Span

Scope = ChainMap[str, Item]
PRELUDE = "<prelude>"


@functools.cache
def prelude() -> dict[str, Item]:
    path = Path(__file__).parents[1] / "prelude.ri"
    return dict(_Program({}).check(File(PRELUDE, path.read_text("utf-8"), path.parent)))


def check(file: File, bind: Callable[[list[Item]], None] = lambda externs: None) -> Scope:
    """What is visible in the file: its own definitions, those of its imports, and the prelude.

    `bind` gets every `extern fn`, also those that only an imported file can see.
    """
    scope = (whole := _Program(prelude())).check(file)
    bind([item for item in whole.items if item.definition.keyword == "fn" and not item.definition.body])
    return scope


class _Program:
    def __init__(self, prelude: dict[str, Item]) -> None:
        self.prelude = prelude
        self.problems: list[Problem] = []
        self.scopes: dict[File, Scope] = {}

    @property
    def items(self) -> list[Item]:
        return [item for scope in self.scopes.values() for item in scope.maps[0].values()]

    def check(self, main: File) -> Scope:
        self.read_all(main)
        self.stop_at_problems()
        items = self.items
        for item in self.in_order(items, self.mentions):
            with self.reporting(item.definition.span):
                self.declare(item)
        for item in items:
            if item.is_declared and item.definition.keyword == "fn":
                with self.reporting(item.definition.span):
                    self.define(item)
        items += [each.default for item in items for each in item.parameters if each.default]
        gradients = [item.gradient for item in items if item.gradient]
        order = self.in_order(items + gradients, lambda item: ((use.callee, use.span) for use in item.uses))
        # A gradient may call its own function, so what it needs reaches that function's callers in a second round.
        for item in order * (2 if gradients else 1):
            with self.reporting(item.definition.span):
                self.pass_on_needs(item)
                item.inlined_steps, item.depth = _cost(item.steps)
        self.stop_at_problems()
        return self.scopes[main]

    def stop_at_problems(self) -> None:
        order = {file: at for at, file in enumerate(self.scopes)}
        unique = {(problem.span, problem.message): problem for problem in self.problems}
        if unique:
            raise ProgramError(sorted(unique.values(), key=lambda each: (order[each.span.file], each.span.start)))

    @contextlib.contextmanager
    def reporting(self, span: Span) -> Iterator[None]:
        try:
            yield
        except Problem as problem:
            self.problems.append(problem)
        except TooLarge as error:
            self.problems.append(error.at(span))
        except AlreadyReported:
            pass

    def read_all(self, main: File) -> None:
        files, by_path = [main], {_identity(Path(main.name)): main}
        imports: list[tuple[File, syntax.Import]] = []
        for file in files:
            self.scopes[file] = ChainMap({}, {}, self.prelude)
            for node in parser.parse(file, self.problems):
                with self.reporting(node.span):
                    if isinstance(node, syntax.Definition):
                        _add(self.scopes[file].maps[0], Item(node), node.span)
                        continue
                    path = file.directory / node.path
                    if _identity(path) not in by_path:
                        files.append(by_path.setdefault(_identity(path), _imported(path, node)))
                    imports.append((by_path[_identity(path)], node))
        for imported, node in imports:
            own, borrowed, _ = self.scopes[node.span.file].maps
            with self.reporting(node.span):
                for name, item in self.scopes[imported].maps[0].items():
                    if name not in own and borrowed.get(name) is not item:
                        _add(borrowed, item, node.span)

    def mentions(self, item: Item) -> Iterator[tuple[Item, Span]]:
        """What must be declared before `item` can be."""
        definition, scope = item.definition, self.scopes[item.definition.span.file]
        nodes = [each for member in definition.members for each in (member.type, member.value)]
        nodes += definition.type, definition.body if definition.keyword == "const" else None
        generics = {name.name for name in syntax.names_in(*definition.generics)}
        return (
            (scope[name.name], name.span)
            for name in syntax.names_in(*nodes)
            if name.name in scope and name.name not in generics
        )

    def in_order(self, items: list[Item], needs: Callable[[Item], Iterable[tuple[Item, Span]]]) -> list[Item]:
        """Each after those that it needs. Reports circles."""
        order, seen = [], set(self.prelude.values())
        for root in (item for item in items if item not in seen):
            path = {root: iter(needs(root))}
            seen.add(root)
            while path:
                last = next(reversed(path))
                needed, span = next(path[last], (None, last.definition.span))
                if needed is None:
                    order.append(path.popitem()[0])
                elif needed in path:
                    way = "" if needed is last else f", through `{last.name}`"
                    hint = "There is no recursion. Repeat a fixed number of times with `for`."
                    self.problems.append(Problem(f"`{needed.name}` depends on itself{way}", span, hint))
                elif needed not in seen:
                    seen.add(needed)
                    path[needed] = iter(needs(needed))
        return order

    def checker(self, item: Item) -> Checker:
        return Checker(item, self.scopes[item.definition.span.file], self.problems)

    def declare(self, item: Item) -> None:
        definition = item.definition
        if definition.name in types.RESERVED:
            raise Problem(f"`{definition.name}` is an element type", definition.span, "Choose another name.")
        for node in definition.generics:
            name = next(syntax.names_in(node))
            if name.name in item.generics or name.name in types.RESERVED:
                raise Problem(f"`{name.name}` is taken", name.span, "Choose another name.")
            item.generics[name.name] = Variable(name.name, name.span, None if node is name else Kind.SHAPE)
        if definition.keyword == "const":
            self.define_constant(item)
        else:
            self.read_signature(item)
            if any(each.kind is Kind.ELEMENT for each in item.generics.values()):
                self.read_signature(item)  # `s: E` is a scalar, even if `E[N]` comes after it
        for variable in item.generics.values():
            variable.kind = variable.kind or Kind.DIMENSION
        item.is_declared = True

    def read_signature(self, item: Item) -> None:
        definition, checker = item.definition, self.checker(item)
        parameters: dict[str, Parameter] = {}
        for member in definition.members:
            with self.reporting(member.span):
                assert isinstance(member.pattern, syntax.Name) and member.type
                name = member.pattern.name
                if name in parameters or (name in item.generics and definition.keyword == "fn"):
                    raise Problem(f"`{name}` is declared twice", member.pattern.span, "Choose another name.")
                type = checker.type_at(member.type)
                default = self.default(member.value, type, item) if member.value else None
                parameters[name] = Parameter(name, type, member.span, default)
        item.parameters = list(parameters.values())
        if definition.type:
            item.type = checker.type_at(definition.type)
        if len(parameters) < len(definition.members):
            raise AlreadyReported
        if definition.keyword == "struct":
            fields, spans = (tuple(getattr(each, what) for each in item.parameters) for what in ("type", "span"))
            arguments = tuple(map(_as_argument, item.generics.values()))
            item.type = types.Struct(item.name, definition.span, arguments, tuple(parameters), fields, spans)

    def default(self, value: syntax.Node, type: types.Type, owner: Item) -> Item:
        item = Item(syntax.Definition(value.span, "const", f"{owner.name}'s default", [], [], None, value))
        is_generic = any(isinstance(each, Variable) for each in inference.elements_of(type))
        self.define_constant(item, None if is_generic else type)
        given = inference.Inference(owner.generics.values(), {}, [(type, item.type)])
        if found := given.difference(type, item.type):
            raise Problem(str(found), value.span, "Change the default, or the parameter's type.")
        return item

    def define_constant(self, item: Item, expected: types.Type | None = None) -> None:
        definition, checker = item.definition, self.checker(item)
        assert definition.body
        type = checker.type_at(definition.type) if definition.type else None
        value = checker.check(definition.body, type or expected)
        if type and definition.type:
            value = checker.conform(value, type, ("the type is declared here", definition.type.span))
        item.type, item.result = value.type, checker.slot_of(value)

    def define(self, item: Item) -> None:
        body, declared = item.definition.body, item.definition.type
        assert declared
        item.steps.clear()
        checker = self.checker(item)
        arguments = [Value(each.type, slot, each.span, each.span) for slot, each in enumerate(item.parameters)]
        checker.locals.update(zip((each.name for each in item.parameters), arguments, strict=True))
        if name := item.definition.gradient:
            with self.reporting(name.span):
                own = [Parameter("", item.type, declared.span)] * 2
                item.gradient = Item(item.definition, item.generics, own + item.parameters)
                transforms.define_gradient(self.checker(item.gradient), item, name)
        if not isinstance(body, syntax.Block):
            if not any(types.leaves(item.type)):
                raise Problem("an `extern fn` must give a tensor", declared.span, "Its launch fills its results.")
            return
        checker.run_lets(body)
        because = f"`{item.name}` is declared to return {item.type} here", declared.span
        item.result = checker.slot_of(checker.conform(checker.check(body.result, item.type), item.type, because))

    def pass_on_needs(self, item: Item) -> None:
        """A generic must hold what its function's body needs, which is known once that function's callees are done."""
        for callee, bindings, span in item.uses:
            for variable, bound in bindings.items():
                for element in inference.elements_of(bound):
                    if not inference.meets(element, variable.need):
                        message = f"`{callee.name}` needs {variable.need} for {variable}, but has {bound}"
                        note = "they are needed here", variable.needed_at
                        self.problems.append(Problem(message, span, variable.need.remedy, [note]))
                    elif isinstance(element, Variable):
                        element.require(variable.need, span)


def _identity(path: Path) -> object:
    try:
        return (status := path.stat()).st_dev, status.st_ino
    except (OSError, ValueError):
        return object()


def _imported(path: Path, node: syntax.Import) -> File:
    try:
        return source.read(path)
    except source.Unreadable as reason:
        hint = "The path is relative to the file that imports it."
        raise Problem(f"cannot import {path}: {reason}", node.span, hint) from None


def _add(items: MutableMapping[str, Item], item: Item, span: Span) -> None:
    if item.name in items:
        note = "the other is here", items[item.name].definition.span
        raise Problem(f"`{item.name}` is defined twice", span, "Rename one of them.", [note])
    items[item.name] = item


def _as_argument(variable: Variable) -> types.Bound:
    if variable.kind is Kind.SHAPE:
        return types.Shape(variable, ())
    if variable.kind is Kind.TYPE:
        return types.Opaque(variable)
    return variable if variable.kind is Kind.ELEMENT else Size.of(variable)


def _cost(steps: list[Step]) -> tuple[int, int]:
    """The least number of steps, and the depth of calls and loops."""
    count = depth = 0
    for step in steps:
        inner = below = 0
        if step.kind == "call":
            inner, below = step.attributes[0].callee.inlined_steps, step.attributes[0].callee.depth + 1
        elif step.kind == "each_leaf":
            inner, below = step.attributes[0].inlined_steps, step.attributes[0].depth + 1
        elif step.kind in ("for", "scan"):
            each, below = _cost(step.attributes[0].steps)
            copies = step.attributes[0].count.constant if step.kind == "for" else 1
            inner, below = (each + 1) * (copies or 1), below + 1
        count, depth = count + inner + 1, max(depth, below)
        if count > limits.STEPS:
            raise too_many_operations().at(step.span)
        if depth > limits.NESTING:
            raise Problem(f"calls and loops are nested more than {limits.NESTING} deep here", step.span, "Use a `for`.")
    return count, depth
