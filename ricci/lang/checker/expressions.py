"""Checks an expression: names, operators, tuples, lists, blocks and loops."""

from __future__ import annotations

import math

from ricci._base.wording import counted
from ricci.lang.checker import axes, calls, elementwise, indexing, notation, types
from ricci.lang.checker.checked import Loop
from ricci.lang.checker.context import Checked, Context, Value
from ricci.lang.checker.dims import ONE, ZERO, Kind, Size, Variable
from ricci.lang.checker.types import List, Literal, Tensor, Tuple, Type
from ricci.lang.frontend import limits, syntax
from ricci.lang.frontend.diagnostics import AlreadyReported, Problem, TooLarge, too_deep
from ricci.lang.frontend.syntax import Node

_WORDS = ("true", "false", "inf")


class Checker(Context):
    def check(self, node: Node, expected: Type | None = None) -> Value:
        self.depth += 1
        try:
            if self.depth > limits.NESTING:
                raise too_deep(node.span)
            value = self._check(node, expected)
        except TooLarge as error:
            raise error.at(node.span) from None
        finally:
            self.depth -= 1
        # A value that was made here gets the whole expression as its origin, not just an operator.
        return value._replace(span=node.span, origin=node.span if value.origin == value.span else value.origin)

    def _check(self, node: Node, expected: Type | None) -> Value:
        match node:
            case Checked():
                return node.value
            case syntax.Name():
                return self._named(node)
            case syntax.Number(value=int(number)):
                return Value(Literal(False, Size.of(number)), None, node.span, node.span)
            case syntax.Number():
                return self.emit("number", [], Literal(True), node.span, node.value)
            case syntax.Unary():
                function = "negative" if node.operator == "-" else "not"
                return elementwise.apply(self, function, f"`{node.operator}`", [self.check(node.operand)], node.span)
            case syntax.Chain():
                return self._chain(node)
            case syntax.Call():
                return calls.call(self, node, expected)
            case syntax.StructOf():
                return calls.struct(self, node)
            case syntax.Field():
                return indexing.field(self, node)
            case syntax.Index():
                return indexing.index(self, node)
            case syntax.TupleOf():
                return self._tuple(node, expected)
            case syntax.ListOf():
                return self._list(node, expected.item if isinstance(expected, List) else None)
            case syntax.Repeat():
                wanted = expected.item if isinstance(expected, List) else None
                item, count = (
                    self.settled(self.check(node.item, wanted), wanted),
                    notation.dimension_of(self, node.count),
                )
                return self.emit("repeat", [item], List(item.type, count), node.span, count)
            case syntax.Block():
                return self._block(node, expected)
            case syntax.For():
                return self._loop(node, expected)
        raise Problem(
            "a range cannot stand here", node.span, "It belongs in an index or a `for`. `..S` starts a shape."
        )

    def _named(self, node: syntax.Name) -> Value:
        name = node.name
        if name in self.locals and not node.generics:
            if (value := self.locals[name]) is None:
                raise AlreadyReported
            return value._replace(span=node.span)
        if variable := notation.generic_named(self, node):
            notation.used_as(variable, Kind.DIMENSION, node)
            return Value(Literal(False, Size.of(variable)), None, node.span, variable.span)
        item = self.find(node)
        if item and item.definition.keyword == "const" and not node.generics:
            if isinstance(item.type, Literal) and item.type.exact:
                return Value(item.type, None, node.span, item.definition.span)
            return self.use(item, [], {}, node.span)._replace(origin=item.definition.span)
        if name in _WORDS:
            number = self.emit(
                "number", [], Literal(True), node.span, math.inf if name == "inf" else float(name == "true")
            )
            return number if name == "inf" else self.emit("cast", [number], Tensor("bool"), node.span)
        if item or name in calls.NAMES:
            is_type = name in types.ELEMENTS or (item and item.definition.keyword in ("struct", "type"))
            hint = "For zeros of that type, write `zeros(...)`." if is_type else f"Call it, as in `{name}(x)`."
            raise Problem(f"`{name}` is a {'type' if is_type else 'function'}, not a value", node.span, hint)
        if node.generics and name in self.locals:
            raise Problem(f"`{name}` has no generics", node.generics[0].span, "Remove them.")
        known = self.locals, self.item.generics, self.names_of("const"), _WORDS
        otherwise = (
            f"Declare it as a generic, as in `{self.item.name}<{name}>`." if name.isupper() else "Bind it with `let`."
        )
        raise Problem(f"there is no `{name}` here", node.span, self.nearest(name, *known, otherwise=otherwise))

    def _chain(self, node: syntax.Chain) -> Value:
        left = self.check(node.first)
        for operation in node.operations:
            right, operator = self.check(operation.operand), operation.operator
            if operator == "@":
                result = axes.matmul(self, left, right, operation.span)
            else:
                result = elementwise.apply(
                    self, elementwise.OPERATORS[operator], f"`{operator}`", [left, right], operation.span
                )
            whole = left.span.to(right.span)
            left = result._replace(span=whole, origin=whole if result.origin == operation.span else result.origin)
        return left

    def _tuple(self, node: syntax.TupleOf, expected: Type | None) -> Value:
        wanted = expected.items if isinstance(expected, Tuple) else ()
        items = []
        for at, item in enumerate(node.items):
            guide = wanted[at] if at < len(wanted) else None
            items.append(self.settled(self.check(item, guide), guide))
        return self.emit("pack", items, Tuple(tuple(each.type for each in items)), node.span)

    def _list(self, node: syntax.ListOf, expected: Type | None) -> Value:
        if not node.items:
            raise Problem("a list cannot be empty", node.span, "Give it an item.")
        items = [self.check(item, expected) for item in node.items]
        lead = min(items, key=lambda each: isinstance(each.type, Literal) and 2 - each.type.is_float)
        lead = self.settled(lead, expected)
        items = [self.conform(item, lead.type, lead.note("another item of the list")) for item in items]
        return self.emit("pack", items, List(lead.type, Size.of(len(items))), node.span)

    def bind(self, pattern: Node, value: Value) -> None:
        if isinstance(pattern, syntax.Name):
            self.locals[pattern.name] = value
            return
        assert isinstance(pattern, syntax.TupleOf)
        if not isinstance(value.type, Tuple) or len(value.type.items) != len(pattern.items):
            message = (
                f"this takes apart a tuple of {counted(len(pattern.items), 'item')}, but the value is {value.type}"
            )
            raise Problem(message, pattern.span, "Write one name for each item.", [value.note("it")])
        for at, item in enumerate(pattern.items):
            self.bind(item, indexing.part(self, value, at, item.span))

    def _bound_value(self, binding: syntax.Binding) -> Value:
        assert binding.value
        if binding.type is None:
            return self.check(binding.value)
        type = self.type_at(binding.type)
        value = self.conform(self.check(binding.value, type), type, ("the type is declared here", binding.type.span))
        return value._replace(origin=binding.type.span)

    def type_at(self, node: Node) -> Type:
        try:
            return notation.type_of(self, node)
        except TooLarge as error:
            raise error.at(node.span) from None

    def _block(self, node: syntax.Block, expected: Type | None) -> Value:
        outer, self.locals = self.locals, self.locals.new_child()
        try:
            self.run_lets(node)
            return self.check(node.result, expected)
        finally:
            self.locals = outer

    def run_lets(self, node: syntax.Block) -> None:
        for let in node.lets:
            try:
                self.bind(let.pattern, self._bound_value(let))
            except (Problem, AlreadyReported) as problem:
                self.problems += [problem] if isinstance(problem, Problem) else []
                self.locals.update({name.name: None for name in syntax.names_in(let.pattern)})

    def _loop(self, node: syntax.For, expected: Type | None) -> Value:
        counter, start, count, inputs = self._range(node)
        first = self.settled(self._bound_value(node.carried), expected) if node.carried else None
        loop = Loop(counter, start, count, self.new_slot(), self.new_slot() if first else None, [], -1)
        outer = self.locals, self.steps
        self.locals, self.steps = self.locals.new_child(), loop.steps
        try:
            if counter:
                self.bind(
                    node.pattern, Value(Literal(False, Size.of(counter)), None, node.pattern.span, node.over.span)
                )
            else:
                self.bind(node.pattern, Value(inputs[0].type.parts[0], loop.item, node.pattern.span, inputs[0].origin))
            if node.carried and first:
                self.bind(node.carried.pattern, first._replace(slot=loop.carried))
            wanted = first.type if first else expected.item if isinstance(expected, List) else None
            self.run_lets(node.body)
            result = self.settled(self.check(node.body.result, wanted), wanted)
            if first:
                self.conform(result, first.type, first.note("what the loop carries"))
            loop.result = self.slot_of(result)
        finally:
            self.locals, self.steps = outer
        if first:
            return self.emit("for", [first, *inputs], first.type, node.span, loop)
        return self.emit("for", inputs, List(result.type, count), node.span, loop)

    def _range(self, node: syntax.For) -> tuple[Variable | None, Size, Size, list[Value]]:
        """The counter, its start and the number of turns; and the list, if the loop has one and no counter."""
        over = node.over
        if not isinstance(over, syntax.Range):
            items = self.check(over)
            if not isinstance(items.type, List):
                hint = "Go over a list, or over a range like `0..N`."
                raise Problem(f"`for` cannot go over {items.type}", over.span, hint, [items.note("it")])
            return None, ZERO, items.type.length, [items]
        if not over.start or not over.stop:
            raise Problem("this range needs both ends", over.span, "Write it like `0..N`.")
        start, stop = (notation.size_of(self, each, "a range's end") for each in (over.start, over.stop))
        count = stop - start
        if not (count.is_never_negative if node.carried else count.is_dimension):
            needed = "0 or more for all sizes" if node.carried else "a dimension, since the loop makes a list"
            raise Problem(f"this range has {count} turns", over.span, f"That must be {needed}.")
        counter = Variable(getattr(node.pattern, "name", "_"), node.pattern.span, Kind.COUNTER)
        counter.extremes = start, stop - ONE
        return counter, start, count, []
