"""What an operator is made of: a launch, its outputs' forms and its gradient."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple, Protocol

from ricci._base.wording import counted, describe, suggestion
from ricci.errors import ArgumentError
from ricci.operators.forms import Form, is_one_output, read_output
from ricci.tracing.nests import Skeleton

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Results(NamedTuple):
    """The parts that an operator's outputs play. They are the same for all shapes."""

    labels: tuple[str, ...]
    skeleton: Skeleton  # of those that the caller gets
    zeroed: tuple[int, ...] = ()
    saved: tuple[int, ...] = ()


class Definition(Protocol):
    """`inputs` are a call's arguments in order, and `options` those that can only be given by name."""

    name: str
    names: Sequence[str]  # of the leading parameters
    mutates: Collection[str]
    roots: Sequence[object]  # the Python code whose outside variables matter
    has_gradient: bool
    given_backward: Callable[..., Any] | None  # the user's own, which takes `(grad, output, *saved, *inputs)`
    warns: bool  # whether the user can do anything about a launch that is run again at each call

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The inputs and the options."""

    def outputs(self, inputs: Sequence[Any], options: Mapping[str, Any]) -> tuple[list[Form], Results]: ...

    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], options: Mapping[str, Any]) -> None: ...

    def backward(
        self, grad: Any, output: Any, saved: Sequence[Any], inputs: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        """A gradient for each input."""

    def backward_reads(self, position: int) -> bool:
        """Whether it uses this one of `(grad, output, *saved, *inputs)`."""


class Launches:
    """The definition that `ricci.op(launch, outputs, ...)` gives."""

    names: Sequence[str]
    mutates: Collection[str]
    roots: Sequence[object]
    warns = True

    def __init__(self, name: str, launch: Any, outputs: Any, backward: Any, roles: Mapping[str, object]) -> None:
        self.name, self.roots, self.given_backward = name, (launch, outputs), backward
        self._launch, self._outputs = _Function("launch", launch), _Function("outputs", outputs)
        self._backward = None if backward is None else _Function("backward", backward)
        self.has_gradient, self.names = backward is not None, [each.name for each in self._launch.positional]
        self.mutates, self._zeroed, self._saved = (self._named(role, given) for role, given in roles.items())

    def _named(self, role: str, given: Any) -> tuple[str, ...]:
        names = (given,) if isinstance(given, str) else given
        if not isinstance(names, tuple | list | set | frozenset):
            raise ArgumentError(f'{self.name}: {role} names parameters, as in ("x",), but got {describe(given)}.')
        for name in names:
            if name not in self.names:
                hint = suggestion(str(name), self.names) or f" Its parameters are {', '.join(self.names) or 'unnamed'}."
                raise ArgumentError(f"{self.name}: {role} names {name!r:.60}, which `launch` does not have.{hint}")
        return tuple(names)

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        inputs, options = list(args), dict(keywords)
        defaults = [each.default for each in self._outputs.positional]
        for position, name in list(enumerate(self.names))[len(args) :]:
            default = defaults[position] if position < len(defaults) else inspect.Parameter.empty
            if (value := options.pop(name, default)) is inspect.Parameter.empty:
                break
            inputs.append(value)
        for name in options:
            if name in self.names or not self._launch.takes(name):
                problem = (
                    "twice, or without the inputs before it" if name in self.names else "and has no such parameter"
                )
                raise ArgumentError(f"{self.name} got `{name}` {problem}. Its launch takes {self._launch.signature}.")
        for each in self._launch.parameters:
            if each.kind is each.KEYWORD_ONLY and each.default is not each.empty:
                options.setdefault(each.name, each.default)
        self._require_fit(self._outputs, len(inputs), options)
        return inputs, options

    def _require_fit(self, function: _Function, count: int, options: Mapping[str, Any]) -> None:
        try:
            function.signature.bind(*range(count), **function.accepted(options))
        except TypeError as error:
            role, order = function.role, "the inputs" if function is self._outputs else "the inputs, then the outputs"
            raise ArgumentError(
                f"{self.name}: `{role}` cannot be called with {counted(count, 'argument')}: {error}. It gets {order}."
            ) from None

    def outputs(self, inputs: Sequence[Any], options: Mapping[str, Any]) -> tuple[list[Form], Results]:
        given = self._outputs(inputs, options)
        is_list = isinstance(given, tuple | list) and not is_one_output(given)
        forms = [read_output(each, self.name) for each in (given if is_list else [] if given is None else [given])]
        self._require_fit(self._launch, len(inputs) + len(forms), options)
        names = self.names[len(inputs) : len(inputs) + len(forms)]
        labels = (*names, *(f"output {at + 1}" for at in range(len(names), len(forms))))
        roles = ("mutates", self.mutates, self.names[: len(inputs)]), ("zeroed", self._zeroed, names)
        for role, named, allowed in (*roles, ("saved", self._saved, names)):
            for name in set(named) - set(allowed):
                part = "an input" if role == "mutates" else "an output"
                raise ArgumentError(f"{self.name}: {role} names `{name}`, which is not {part} of this call.")
        if not forms and not self.mutates:
            raise ArgumentError(f"{self.name} has no outputs and changes nothing. Name what it changes in mutates=.")
        zeroed, saved = (tuple(sorted(map(labels.index, set(each)))) for each in (self._zeroed, self._saved))
        visible = len(forms) - len(saved)
        is_single = visible == 1 and (bool(saved) or not is_list)
        return forms, Results(labels, None if is_single else (tuple, (), (None,) * visible), zeroed, saved)

    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._launch((*inputs, *outputs), options)

    def backward(
        self, grad: Any, output: Any, saved: Sequence[Any], inputs: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        assert self._backward is not None
        return self._backward((grad, output, *saved, *inputs), options)

    def backward_reads(self, position: int) -> bool:
        if type(self.given_backward) is not FunctionType:
            return self.has_gradient
        code = self.given_backward.__code__
        if position >= code.co_argcount or {"locals", "vars", "eval"} & set(code.co_names):
            return True
        operands = (each.argval for each in dis.get_instructions(code))
        name = code.co_varnames[position]
        return any(name in each if type(each) is tuple else name == each for each in operands)


class _Function:
    """One of the user's, with its parameters read once."""

    def __init__(self, role: str, function: Any) -> None:
        if not callable(function):
            example = " such as `lambda x: x`," if role == "outputs" else ""
            raise ArgumentError(f"ricci.op takes a function for `{role}`,{example} but got {describe(function)}.")
        self.role, self.function = role, function
        try:
            self.signature = inspect.signature(function)
        except ValueError:  # a compiled callable, such as a Launcher
            self.signature = inspect.Signature([inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)])
        self.parameters = list(self.signature.parameters.values())
        self.positional = [each for each in self.parameters if each.kind in _POSITIONAL]
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in self.parameters)

    def takes(self, name: str) -> bool:
        return self._takes_any or name in self.signature.parameters

    def accepted(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in options.items() if self.takes(name)}

    def __call__(self, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        return self.function(*args, **self.accepted(options))
