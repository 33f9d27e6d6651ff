"""Numbers that remember how they follow from a call's own, so that a trace also holds for other values."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

Formula = Callable[[Sequence[Any]], Any]  # of a call's arguments


class Conditions(list[tuple[Formula, object]]):
    """A trace holds while each formula gives its outcome."""

    is_closed = False

    def close(self) -> None:
        """A number that the function has kept is a constant from now on."""
        self.is_closed = True


class NeedsValue(BaseException):
    """The traced function has asked for the value of a number that is known only when the work runs."""


class Scalar:
    """Arithmetic gives another. Any other use adds a condition to the trace.

    It is no subclass of float, since C code would then read its value unseen.
    """

    __slots__ = ("conditions", "formula", "value")
    __array_priority__ = 1  # NumPy's scalars then leave arithmetic to this class

    def __init__(self, value: Any, formula: Formula, conditions: Conditions | None) -> None:
        """Without `conditions` the value is unknown, and `value` is a zero of its type."""
        self.value, self.formula, self.conditions = value, formula, conditions

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # for `isinstance`

    def _observe(self, formula: Formula, outcome: object) -> None:
        if self.conditions is None:
            raise NeedsValue
        if not self.conditions.is_closed:
            self.conditions.append((formula, outcome))

    @property
    def is_constant(self) -> bool:
        return self.conditions is not None and self.conditions.is_closed

    def pinned(self) -> Any:
        """The value, to which the trace is then tied."""
        formula = self.formula
        # As text, so that a NaN equals itself and the two zeros differ.
        self._observe(lambda given: repr(formula(given)), repr(self.value))
        return self.value

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.value, name):
            raise AttributeError(f"{type(self.value).__name__!r} object has no attribute {name!r}")
        return getattr(self.pinned(), name)


class _Integer(Scalar):
    __slots__ = ()

    def __index__(self) -> int:
        return operator.index(self.pinned())


def scalar(value: Any, formula: Formula, conditions: Conditions | None) -> Scalar:
    return (_Integer if isinstance(value, int) else Scalar)(value, formula, conditions)


def _joined(function: Callable[..., Any], operands: Sequence[Any]) -> tuple[Formula, Conditions | None]:
    scalars = [each for each in operands if isinstance(each, Scalar)]
    parts = [each.formula if isinstance(each, Scalar) else _constant(each) for each in operands]
    conditions = None if any(each.conditions is None for each in scalars) else scalars[0].conditions
    return lambda given: function(*[part(given) for part in parts]), conditions


def _constant(value: object) -> Formula:
    return lambda given: value


def _values(operands: Sequence[Any]) -> list[Any]:
    return [each.value if isinstance(each, Scalar) else each for each in operands]


def _applied(apply: Callable[..., Any], function: Callable[..., Any], given: Sequence[Any]) -> Any:
    operands = [each.value if isinstance(each, Scalar) and each.is_constant else each for each in given]
    return apply(function, *operands) if any(isinstance(each, Scalar) for each in operands) else function(*operands)


def _computed(function: Callable[..., Any], *operands: Any) -> Any:
    if not all(isinstance(each, numbers.Real) for each in _values(operands)):
        return _of_value(function, *operands)
    formula, conditions = _joined(function, operands)
    if conditions is None:
        return scalar(0 * function(*[type(each)(1) for each in _values(operands)]), formula, None)
    return scalar(function(*_values(operands)), formula, conditions)


def _compared(function: Callable[..., Any], *operands: Any) -> Any:
    formula, conditions = _joined(function, operands)
    if conditions is None:
        raise NeedsValue
    outcome = function(*_values(operands))
    conditions.append((formula, outcome))
    return outcome


def _define(name: str, apply: Callable[..., Any], function: Callable[..., Any], is_reflected: bool = False) -> None:
    step = -1 if is_reflected else 1
    setattr(Scalar, f"__{name}__", lambda *operands: _applied(apply, function, operands[::step]))


def _of_value(function: Callable[..., Any], *operands: Any) -> Any:
    return function(*[each.pinned() if isinstance(each, Scalar) else each for each in operands])


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    _define(_name, _computed, getattr(operator, f"__{_name}__"))
    _define(f"r{_name}", _computed, getattr(operator, f"__{_name}__"), is_reflected=True)
for _name in ("neg", "pos", "abs", "invert"):
    _define(_name, _computed, getattr(operator, _name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, _compared, getattr(operator, _name))
for _function in (int, float, complex, hash, repr, str, format, round, divmod):
    _define(_function.__name__, _of_value, _function)
_define("rdivmod", _of_value, divmod, is_reflected=True)
for _name in ("floor", "ceil", "trunc"):
    _define(_name, _of_value, operator.methodcaller(f"__{_name}__"))
