"""What every part of the checker works with."""

from __future__ import annotations

import abc
import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ricci._base.wording import counted
from ricci.lang.checker import hints, inference
from ricci.lang.checker.checked import Item, Step, Use
from ricci.lang.checker.dims import Need, Variable
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.checker.types import Bindings, Literal, Tensor, Type, substituted
from ricci.lang.frontend import syntax
from ricci.lang.frontend.diagnostics import MAX_SHOWN, AlreadyReported, Note, Problem, nearest
from ricci.lang.frontend.source import Span


class Value(NamedTuple):
    type: Type
    slot: int | None  # None for an exact literal, until a step needs it
    span: Span
    origin: Span  # where its shape was written or made

    def note(self, role: str) -> Note:
        return f"{role} is {self.type}, from here", self.origin


@dataclass(eq=False)
class Checked(syntax.Node):
    """Stands in a tree for something that has been checked already."""

    value: Value


class Context(abc.ABC):
    def __init__(self, item: Item, scope: Mapping[str, Item], problems: list[Problem]) -> None:
        self.item, self.scope, self.problems = item, scope, problems
        self.locals: ChainMap[str, Value | None] = ChainMap()  # None where the binding had a mistake
        self.steps = item.steps
        self.slots = len(item.parameters)
        self.depth = 0  # of the expression that is being checked

    @abc.abstractmethod
    def check(self, node: syntax.Node, expected: Type | None = None) -> Value:
        """`expected` only guides literals. Comparing it with the result is up to the caller."""

    def new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def emit(self, kind: str, inputs: Sequence[Value], type: Type, span: Span, *attributes: Any) -> Value:
        slots = tuple(map(self.slot_of, inputs))
        self.steps.append(Step(self.new_slot(), kind, slots, attributes, type, span))
        return Value(type, self.slots - 1, span, next((each.origin for each in inputs if each.type == type), span))

    def use(self, item: Item, arguments: Sequence[Value], bindings: Bindings, span: Span) -> Value:
        """Calls a function, or reads a constant."""
        self.item.uses.append(Use(item, bindings, span))
        return self.emit("call", arguments, substituted(item.type, bindings), span, self.item.uses[-1])

    def slot_of(self, value: Value) -> int:
        if value.slot is not None:
            return value.slot
        assert isinstance(value.type, Literal)
        return self.slot_of(self.emit("number", [], value.type, value.span, value.type.exact))

    def find(self, name: syntax.Name) -> Item | None:
        item = self.scope.get(name.name)
        if item and not item.is_declared:
            raise AlreadyReported
        return item

    def names_of(self, keyword: str) -> Iterator[str]:
        return (name for name, item in self.scope.items() if item.definition.keyword == keyword)

    def nearest(self, wrong: str, *choices: Iterable[str], otherwise: str) -> str:
        """Gives up after as many mistakes as are shown, since each search reads every name."""
        return nearest(wrong, itertools.chain(*choices), otherwise) if len(self.problems) < MAX_SHOWN else otherwise

    def settled(self, value: Value, expected: Type | None = None) -> Value:
        """Gives a literal the expected type if it can have it, and otherwise f32 or i32."""
        if not isinstance(value.type, Literal):
            return value
        fits = expected is not None and inference.accepts(expected, value.type)
        type = expected if expected and fits else inference.default(value.type)
        self.admit(value, type)
        return self.emit("settle", [value], type, value.span)

    def admit(self, literal: Value, beside: Type) -> None:
        assert isinstance(literal.type, Literal)
        need = Need.FLOATS if literal.type.is_float else Need.NUMBERS
        self.require(literal._replace(type=beside), need, f"{literal.type}", literal.span, "what is beside it")
        number = literal.type.exact.constant if literal.type.exact else None
        for element in inference.elements_of(beside):
            if number and isinstance(element, str) and DTYPES[element].is_integer and not DTYPES[element].holds(number):
                message, hint = DTYPES[element].misfit(number)
                raise Problem(message, literal.span, hint)

    def require(self, value: Value, need: Need, user: str, span: Span, role: str = "this") -> None:
        for element in inference.elements_of(value.type):
            if not inference.meets(element, need):
                message = f"{user} needs {need}, but {role} is {value.type}"
                notes = [value.note("it")] if value.origin != span else []
                raise Problem(message, span, need.remedy, notes)
            if isinstance(element, Variable):
                element.require(need, span)

    def tensor(self, node: syntax.Node, user: str) -> tuple[Value, Tensor]:
        return self.tensor_value(self.check(node), user)

    def integers(self, node: syntax.Node, user: str, role: str) -> tuple[Value, Tensor]:
        value, type = self.tensor(node, user)
        self.require(value, Need.INTEGERS, user, value.span, role)
        return value, type

    def tensor_value(self, value: Value, user: str) -> tuple[Value, Tensor]:
        value = self.settled(value)
        if not isinstance(value.type, Tensor):
            hint = (
                "Use one of its parts." if value.type.parts else "Give it a shape in the signature, like `E[..S, N]`."
            )
            raise Problem(f"{user} needs a tensor, but this is {value.type}", value.span, hint, [value.note("it")])
        return value, value.type

    def conform(self, value: Value, expected: Type, because: Note) -> Value:
        value = self.settled(value, expected)
        if found := inference.difference(expected, value.type):
            notes = [because, value.note("the value")] if value.origin != value.span else [because]
            raise Problem(str(found), value.span, hints.for_types(found.expected, found.actual), notes)
        return value


def arguments_by_name(
    given: Sequence[syntax.Argument], user: str, names: Sequence[str], optional: Sequence[str], span: Span, usage: str
) -> dict[str, syntax.Node]:
    """Matches arguments to `names`, by position and then by name."""
    found: dict[str, syntax.Node] = {}
    known, spared = set(names), set(optional)
    for position, argument in enumerate(given):
        if argument.name is None and position and given[position - 1].name:
            raise Problem("an argument without a name follows a named one", argument.span, "Name it too.")
        if argument.name is None and position >= len(names):
            raise Problem(f"{user} takes {counted(len(names), 'argument')}, not {len(given)}", argument.span, usage)
        name = argument.name or names[position]
        if name not in known:
            raise Problem(f"{user} has no `{name}`", argument.span, nearest(name, names, usage))
        if name in found:
            raise Problem(f"`{name}` is given twice", argument.span, "Remove one.")
        found[name] = argument.value
    if missing := [f"`{name}`" for name in names if name not in found and name not in spared]:
        raise Problem(f"{user} needs {', '.join(missing)} too" if given else f"{user} needs {missing[0]}", span, usage)
    return found
