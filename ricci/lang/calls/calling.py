"""Takes a call from Python to a back end, and remembers the way for the next call like it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

from ricci._base import console
from ricci._base.lazy import imported
from ricci._base.locks import Lock
from ricci._base.wording import counted, describe, suggestion
from ricci._core.device.device import device as find_device
from ricci._core.device.recorder import find_recorder
from ricci._core.launch.rehearsal import has_sanitizers
from ricci.errors import ArgumentError
from ricci.lang.calls import boundary, donation, runners
from ricci.lang.calls._trees import find_overlap, put_together, take_apart
from ricci.lang.calls.leaves import Leaf, as_host_values
from ricci.lang.calls.options import Options
from ricci.lang.calls.pairing import donated_outputs
from ricci.lang.calls.runners import Runner
from ricci.lang.checker import types
from ricci.lang.checker.checked import Item
from ricci.lang.frontend.diagnostics import Problem, ProgramError, TooLarge
from ricci.lang.gpu.find_attention import why_not_fused, with_attention, with_plain_attention
from ricci.lang.gpu.recording import unrecorded
from ricci.lang.ir.buckets import bucketed
from ricci.lang.ir.differentiate import differentiate
from ricci.lang.ir.masks import with_masks
from ricci.lang.ir.primitives.effects import printed
from ricci.lang.ir.ranks import Ranks
from ricci.lang.ir.simplify import simplify
from ricci.lang.ir.specialize import bounded, literal_value, specialize
from ricci.lang.ir.ssa import Program
from ricci.runtime.memory import Array

MAX_SPECIALIZATIONS = 256  # of one function
_PASS_DIMS = 'Pass dims={{"{}": SIZE}}.'
_MAX_WITH_SPARES = 4  # only the latest specializations keep memory for their next call


@contextlib.contextmanager
def _located(item: Item) -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        raise ProgramError([problem]) from None
    except TooLarge as error:
        raise ProgramError([error.at(item.definition.span)]) from None


def compiled(
    item: Item,
    bindings: types.Bindings,
    float64: bool = False,
    tf32: bool | None = None,
    until: str = "simplify",
    ranks: Ranks | None = None,
) -> Program:
    """`tf32` is None for NumPy. Only a GPU that may use TF32 fuses attention."""
    with _located(item):
        program = specialize(item, bindings, float64, ranks)
        if tf32:
            try:
                return bucketed(simplify(differentiate(with_masks(with_attention(program)))))
            except (Problem, TooLarge) as failure:  # only the plain form has a second gradient
                program = with_plain_attention(program, why_not_fused(failure))
        elif tf32 is not None:
            program = with_plain_attention(program, "the program was loaded with `tf32=False`")
        elif until != "specialize":
            program = with_plain_attention(program)
        if until != "specialize":
            program = differentiate(with_masks(program))
        return bucketed(simplify(program)) if until == "simplify" else program


def _numbers_and_donated(leaves: Sequence[Leaf], donors: Sequence[str]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    numbers = tuple(position for position, leaf in enumerate(leaves) if leaf.is_number)
    return numbers, tuple(position for position, leaf in enumerate(leaves) if leaf.parameter in donors)


def _skeleton(item: Item, bindings: types.Bindings) -> Any:
    return boundary.assembled(bounded(types.substituted(item.type, bindings)), itertools.count())


def _pairing(item: Item, bindings: types.Bindings, numbers: Sequence[int], donated: Sequence[int]) -> runners.Pairing:
    inputs = itertools.count()
    nests = [boundary.assembled(types.substituted(each.type, bindings), inputs) for each in item.parameters]
    results = _skeleton(item, bindings)
    return functools.partial(donated_outputs, arguments=nests, results=results, numbers=set(numbers), donated=donated)


class _Route:
    """The decisions that are made once for all calls whose arguments have the same forms."""

    def __init__(
        self, name: str, key: object, runner: Runner, leaves: list[Leaf], donated: Sequence[int], skeleton: Any
    ) -> None:
        self.name, self.runner, self.skeleton, self.donated = name, runner, skeleton, donated
        self.key = key  # the runner's, in the caller's cache
        self.printed = printed(runner.program)
        self.labels = [leaf.label for leaf in leaves]
        self.order: list[int] | None = None  # puts the leaves in the signature's order, if a dict has another
        converters = [(position, runner.converter(position, leaf)) for position, leaf in enumerate(leaves)]
        self.converters = [(position, convert) for position, convert in converters if convert]
        self.from_host = {position for position, leaf in enumerate(leaves) if leaf.device is None}
        self.sizes = [leaf.nbytes if leaf.is_dense and donation.is_written(leaf) else 0 for leaf in leaves]
        self.is_donated = [position in donated for position in range(len(leaves))] if donated else []
        # The back end closes the arrays that it overwrites in place.
        in_place = {at for at in runner.donated_outputs.values() if not converters[at][1]}
        self.to_close = [at for at in donated if at not in in_place and isinstance(leaves[at].value, Array)]
        # A converter hands the back end a copy, so the result must be copied to the donated array afterwards.
        self.write_backs = [
            (output, position, leaves[position]._replace(value=None))
            for output, position in runner.donated_outputs.items()
            if converters[position][1] and donation.is_written(leaves[position])
        ]
        self.written = [at for at in runner.donated_outputs.values() if donation.is_written(leaves[at])]
        self.written_views = [at for at in self.written if not leaves[at].is_dense]

    def call(self, given: list[Any], addresses: list[int]) -> Any:
        if self.order:
            given, addresses = [given[at] for at in self.order], [addresses[at] for at in self.order]
        pair = find_overlap(addresses, self.sizes, self.is_donated) if self.donated else None
        if not pair and self.written_views:
            pair = donation.find_shared(given, self.written_views, self.written)
        if pair:
            first, second = (self.labels[position] for position in pair)
            raise ArgumentError(
                f"{self.name}: `{first}` is donated, but shares its memory with `{second}`. Pass a copy of one of them."
            )
        for _, position, leaf in self.write_backs:
            donation.require_writable(self.name, leaf, given[position])
        arguments = given.copy()
        for position, convert in self.converters:
            arguments[position] = value = convert(given[position])
            if type(value) is Array:
                addresses[position] = value.ptr
        if has_sanitizers():
            with imported("ricci.lang.calls.nans").checked(self.name, self.runner.program, arguments):
                results = self.runner.run(arguments, addresses, self.from_host)
        else:
            results = self.runner.run(arguments, addresses, self.from_host)
        for output, position, _ in self.write_backs:
            donation.write_back(results[output], given[position])
        for position in self.to_close:
            given[position].close()
        for output, label in self.printed.items():
            with contextlib.suppress(console.OutputError):  # which must not cost the results
                console.print_result(f"{label} = {results[output].numpy()}")
        return put_together(self.skeleton, results)


class Caller:
    def __init__(self, item: Item, options: Options) -> None:
        self.item, self.options = item, options
        self.names = [each.name for each in item.parameters]
        self.defaults = {each.name: each.default for each in item.parameters if each.default}
        self.default_values: dict[str, Any] = {}
        self.donors: tuple[str, ...] = ()  # the latest that were found valid
        self.routes: dict[object, _Route] = {}
        self.cache: OrderedDict[object, Runner] = OrderedDict()
        self.recent: list[Runner | None] = [None]
        self.lock = Lock()

    def call(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        dims, donate = self.take_options(keywords) if keywords else (None, None)
        return self.with_dims(args, keywords, dims, _PASS_DIMS, donate)

    def take_options(self, keywords: dict[str, Any]) -> tuple[object, object]:
        dims = None if "dims" in self.names else keywords.pop("dims", None)
        return dims, None if "donate" in self.names else keywords.pop("donate", None)

    def explain(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> str:
        from ricci.lang.gpu import compiler, explanation, machine

        item, tf32, (dims, donate) = self.item, self.options.tf32, self.take_options(keywords)
        arguments = boundary.Arguments(item, self.in_order(args, keywords), self.options.float64)
        bindings = arguments.bindings({} if dims is None else boundary.read_dims(item, dims), _PASS_DIMS)
        numbers, donated = _numbers_and_donated(arguments.leaves, () if donate is None else self.read_donate(donate))
        program, device = (
            compiled(item, bindings, tf32=tf32, ranks=self.options.group),
            arguments.device or find_device(),
        )
        try:
            is_gpu = device._driver.runs_machine_code
            target = machine.of_device(device, tf32) if is_gpu else machine.of_target("sm_90a", tf32)
            pairs = _pairing(item, bindings, numbers, donated)(program)
            plan = compiler.cached_plan(program, target, numbers, pairs, lambda kernel: None)
        except machine.Unsupported as reason:
            return f"{item.name} has no kernels, since {reason}."
        title = f"{item.name} on {device.name if is_gpu else 'an H100'}"
        return "\n".join(explanation.described(title, program, plan))

    def with_dims(
        self, args: tuple[Any, ...], keywords: dict[str, Any], dims: object, remedy: str, donate: object = None
    ) -> Any:
        item = self.item
        if isinstance(item.type, types.Literal):
            with _located(item):
                return literal_value(item)
        given = {} if dims is None else boundary.read_dims(item, dims)
        donors = () if donate is None else self.read_donate(donate)
        if keywords or len(args) != len(self.names):
            args = self.in_order(args, keywords)
        is_recorded = find_recorder() is not None
        if (parts := take_apart(args)) is None:
            arguments = boundary.Arguments(item, args, self.options.float64)
            route = self.route(arguments, given, remedy, donors, is_recorded)
            leaves, addresses = [leaf.value for leaf in arguments.leaves], [leaf.address for leaf in arguments.leaves]
        else:
            forms, leaves, addresses = parts
            key = forms, tuple(given.items()), donors, is_recorded
            if (known := self.routes.get(key)) is None:
                known = self.route(
                    boundary.Arguments(item, args, self.options.float64), given, remedy, donors, is_recorded
                )
                order = boundary.signature_order(item, args)
                known.order = None if order == sorted(order) else order
                self.routes[key] = known
            route = known
        if route.runner is not self.recent[-1]:
            self.use(route.runner, route.key)
        return route.call(leaves, addresses)

    def route(
        self,
        arguments: boundary.Arguments,
        given: types.Bindings,
        remedy: str,
        donors: tuple[str, ...],
        is_recorded: bool,
    ) -> _Route:
        item, leaves, bindings = self.item, arguments.leaves, arguments.bindings(given, remedy)
        device = arguments.device or find_device()
        options = runners.options_for(item.name, self.options, is_recorded)
        numbers, donated = _numbers_and_donated(leaves, donors)
        for leaf in (leaves[position] for position in donated):
            if leaf.is_readonly:
                donation.require_writable(item.name, leaf, leaf.value)
        key = arguments.forms, tuple(given.items()), device, numbers, donated, options.backend
        with self.lock, _located(item):
            skeleton = _skeleton(item, bindings)
            if (runner := self.cache.pop(key, None)) is None:
                pair = _pairing(item, bindings, numbers, donated)
                compile = functools.partial(compiled, item, bindings, self.options.float64, ranks=options.group)
                runner = runners.make(item.name, compile, device, options, numbers, pair)
            self.cache[key] = runner
            if len(self.cache) > MAX_SPECIALIZATIONS or len(self.routes) > 4 * MAX_SPECIALIZATIONS:
                self.routes = {}  # each is soon found again
            if len(self.cache) > MAX_SPECIALIZATIONS:
                self.cache.popitem(last=False)
        return _Route(item.name, key, runner, leaves, donated, skeleton)

    def use(self, runner: Runner, key: object) -> None:
        with self.lock:
            if key in self.cache:
                self.cache.move_to_end(key)
            self.recent = [*(each for each in self.recent if each is not runner), runner]
            if len(self.recent) > _MAX_WITH_SPARES and (oldest := self.recent.pop(0)):
                oldest.release_spares()

    def read_donate(self, donate: object) -> tuple[str, ...]:
        if donate is (known := self.donors) or (type(donate) is str and (donate,) == known):
            return known
        names = (donate,) if isinstance(donate, str) else donate
        if not isinstance(names, tuple | list | set | frozenset):
            raise ArgumentError(
                f'{self.item.name}: donate names parameters, as in ("p", "state"), not {describe(donate)}.'
            )
        for name in names:
            if not isinstance(name, str) or name not in self.names:
                hint = suggestion(str(name), self.names) or f" Name some of {', '.join(self.names) or 'none'}."
                raise ArgumentError(f"{self.item.name} has no parameter {name!r:.60} to donate.{hint}")
        self.donors = known = tuple(names)
        return known

    def default(self, name: str) -> Any:
        if name not in self.default_values:
            with find_device("cpu"), unrecorded():
                value = Caller(self.defaults[name], self.options._replace(backend="numpy")).call((), {})
                self.default_values[name] = as_host_values(value)
        return self.default_values[name]

    def in_order(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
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
                    else " That is an option of `load`."
                    if keyword in Options._fields
                    else suggestion(keyword, self.names)
                )
                raise ArgumentError(f"{name} has no parameter `{keyword}`.{hint or f' It is {self.item}.'}")
        rest = self.names[len(args) :]
        if missing := [each for each in rest if each not in keywords and each not in self.defaults]:
            raise ArgumentError(f"{name} needs {', '.join(missing)} too. It is {self.item}.")
        return (*args, *(keywords[each] if each in keywords else self.default(each) for each in rest))
