"""Runs the passes for a call from Python, and keeps what they made."""

from __future__ import annotations

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import ricci
from ricci._wording import counted, suggestion
from ricci.errors import ArgumentError
from ricci.lang import boundary, types
from ricci.lang.checked import Item
from ricci.lang.diagnostics import Problem, ProgramError, TooLarge
from ricci.lang.differentiate import differentiate
from ricci.lang.evaluate import Plan
from ricci.lang.simplify import simplify
from ricci.lang.specialize import literal_value, specialize
from ricci.lang.ssa import Node, Program

MOST_SPECIALIZATIONS = 256  # of one function


@contextlib.contextmanager
def _located(item: Item) -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        raise ProgramError([problem]) from None
    except TooLarge as error:
        raise ProgramError([error.at(item.definition.span)]) from None


def compiled(item: Item, bindings: types.Bindings, float64: bool = False, until: str = "simplify") -> Program:
    with _located(item):
        program = specialize(item, bindings, float64)
        if until != "specialize":
            program = differentiate(program)
        return simplify(program) if until == "simplify" else program


class _Specialization(NamedTuple):
    plan: Plan
    inputs: list[Node]
    outputs: list[Node]
    result: types.Type


class Caller:
    def __init__(self, item: Item, float64: bool) -> None:
        self.item, self.float64 = item, float64
        self.names = [each.name for each in item.parameters]
        self.defaults = {each.name: Caller(each.default, float64) for each in item.parameters if each.default}
        self.cache: OrderedDict[object, _Specialization] = OrderedDict()
        self.lock = threading.Lock()

    def call(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        dims = None if "dims" in self.names else keywords.pop("dims", None)
        return self.with_dims(args, keywords, dims, 'Pass dims={{"{}": SIZE}}.')

    def with_dims(self, args: tuple[Any, ...], keywords: dict[str, Any], dims: object, remedy: str) -> Any:
        item = self.item
        if isinstance(item.type, types.Literal):
            with _located(item):
                return literal_value(item)
        given = {} if dims is None else boundary.read_dims(item, dims)
        arguments = boundary.Arguments(item, self.in_order(args, keywords), self.float64)
        key = tuple(piece.look for piece in arguments.pieces), tuple(given.items())
        with self.lock:
            if key not in self.cache:
                self.cache[key] = self.specialized(arguments.bindings(given, remedy))
                if len(self.cache) > MOST_SPECIALIZATIONS:
                    self.cache.popitem(last=False)
            self.cache.move_to_end(key)
            plan, inputs, outputs, result = self.cache[key]
        values = plan.run(arguments.held(inputs))
        with arguments.device or ricci.device():
            return boundary.assembled(result, map(boundary.to_array, values, outputs))

    def specialized(self, bindings: types.Bindings) -> _Specialization:
        program = compiled(self.item, bindings, self.float64)
        inputs = [node for node in program.nodes if node.primitive == "input"]
        with _located(self.item):
            return _Specialization(Plan(program), inputs, program.outputs, types.substituted(self.item.type, bindings))

    def in_order(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        name = self.item.name
        if len(args) > len(self.names):
            raise ArgumentError(
                f"{name} takes {counted(len(self.names), 'argument')}, but got {len(args)}. It is {self.item}."
            )
        for keyword in keywords:
            if keyword in self.names[: len(args)]:
                raise ArgumentError(f"{name} got `{keyword}` twice. Pass it once.")
            if keyword not in self.names:
                hint = (
                    f' Pass dims={{"{keyword}": ...}}.'
                    if keyword in self.item.generics
                    else suggestion(keyword, self.names)
                )
                raise ArgumentError(f"{name} has no parameter `{keyword}`.{hint or f' It is {self.item}.'}")
        rest = self.names[len(args) :]
        if missing := [each for each in rest if each not in keywords and each not in self.defaults]:
            raise ArgumentError(f"{name} needs {', '.join(missing)} too. It is {self.item}.")
        return [*args, *(keywords[each] if each in keywords else self.defaults[each].call((), {}) for each in rest)]
