"""What the checker makes of a function: a flat list of typed steps, still generic."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ricci.lang.checker.dims import Kind, Size, Variable
from ricci.lang.checker.types import Bindings, Tuple, Type
from ricci.lang.frontend import syntax
from ricci.lang.frontend.source import Span


class Step(NamedTuple):
    """Reads slots and fills one. `specialize` says what each kind does, and what its attributes are."""

    slot: int
    kind: str
    inputs: tuple[int, ...]
    attributes: tuple[Any, ...]
    type: Type
    span: Span


@dataclass(eq=False)
class Loop:
    counter: Variable | None  # None if it goes over a list
    start: Size
    count: Size
    item: int
    carried: int | None
    steps: list[Step]
    result: int


class Parameter(NamedTuple):
    name: str
    type: Type
    span: Span
    default: Item | None = None


class Use(NamedTuple):
    callee: Item
    bindings: Bindings
    span: Span


@dataclass(eq=False)
class Item:
    """A function, a struct, or a constant, which is a function with no parameters. Parameters fill the first slots."""

    definition: syntax.Definition
    generics: dict[str, Variable] = field(default_factory=dict)
    parameters: list[Parameter] = field(default_factory=list)  # or fields
    type: Type = field(default_factory=lambda: Tuple(()))  # of the result
    is_declared: bool = False  # whether its signature has been checked, and had no mistake
    steps: list[Step] = field(default_factory=list)
    result: int = -1  # an `extern fn` has no steps, and no slot for its result
    uses: list[Use] = field(default_factory=list)
    inlined_steps: int = 0  # a lower bound, once calls are inlined
    depth: int = 0  # of calls and loops
    launch: Callable[..., object] | None = None  # runs an `extern fn`
    gradient: Item | None = None  # from `with grad`: it takes the result's gradient, the result and the arguments
    with_gradients: tuple[int, ...] = ()  # the parameters whose gradients that gives

    @property
    def name(self) -> str:
        return self.definition.name

    def __str__(self) -> str:
        names = [f"..{name}" if variable.kind is Kind.SHAPE else name for name, variable in self.generics.items()]
        generics = f"<{', '.join(names)}>" if names else ""
        parameters = ", ".join(f"{each.name}: {each.type}" for each in self.parameters)
        return f"{self.name}{generics}({parameters}) -> {self.type}"


def listing(item: Item) -> Iterator[str]:
    yield f"fn {item} {{"
    yield from (f"    %{slot} = {parameter.name}" for slot, parameter in enumerate(item.parameters))
    yield from _block(item.steps, item.result, "    ")
    yield "}"


def _block(steps: list[Step], result: int, indent: str) -> Iterator[str]:
    for step in steps:
        words = [*map(_shown, step.attributes), *(f"%{slot}" for slot in step.inputs)]
        yield f"{indent}%{step.slot}: {step.type} = {step.kind} {' '.join(words)}".rstrip()
        if step.kind in ("for", "scan"):
            yield from _block(step.attributes[0].steps, step.attributes[0].result, indent + "    ")
    yield f"{indent}%{result}"


def _shown(attribute: object) -> str:
    if isinstance(attribute, Use):
        bindings = ", ".join(f"{variable} = {bound}" for variable, bound in attribute.bindings.items())
        return attribute.callee.name + (f"<{bindings}>" if bindings else "")
    if isinstance(attribute, Item):
        return attribute.name
    if isinstance(attribute, Loop):
        carried = "" if attribute.carried is None else f" with %{attribute.carried}"
        return f"{attribute.counter or f'%{attribute.item}'}{carried}, {attribute.count} times:"
    return f"[{', '.join(map(_shown, attribute))}]" if isinstance(attribute, tuple) else str(attribute)
