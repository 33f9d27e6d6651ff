"""The intermediate form: what every primitive must have, the verifier, several results, and bodies."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest
from support.lang import on_host
from support.lang_ptx import assert_near, normal
from support.primitives import primitives

import ricci.lang
from ricci.lang.calls import calling
from ricci.lang.checker import calls, elementwise, program
from ricci.lang.frontend.diagnostics import Problem
from ricci.lang.frontend.source import File, Span
from ricci.lang.gpu import compiler, lowering, machine
from ricci.lang.ir import verifier
from ricci.lang.ir.builder import Builder, Pass
from ricci.lang.ir.differentiate import differentiate
from ricci.lang.ir.evaluate import Interpreter
from ricci.lang.ir.listing import listing
from ricci.lang.ir.masks import with_masks
from ricci.lang.ir.primitives.attention import Attention
from ricci.lang.ir.primitives.autodiff import Checkpoint, Grad, OwnGradient, StopGrad, Variable
from ricci.lang.ir.primitives.base import Primitive, Result, WithBody
from ricci.lang.ir.primitives.elementwise import ELEMENTWISE, Add, Exp
from ricci.lang.ir.primitives.gradients import Gradient
from ricci.lang.ir.primitives.images import Convolution
from ricci.lang.ir.primitives.layout import Reshape, Slice, Transpose
from ricci.lang.ir.primitives.matmul import Matmul
from ricci.lang.ir.primitives.sources import Input
from ricci.lang.ir.simplify import simplify
from ricci.lang.ir.ssa import Program, Type
from ricci.lang.ir.sweep import Sweep

SPAN = Span(File("test.ri", "x", Path()), 0, 1)
HOPPER = machine.of_target("sm_90a", True)


def traced(function, *types):
    """The program in which `function(builder, *inputs)` gives the outputs."""
    builder = Builder(SPAN)
    return builder.finish(function(builder, *[builder.input("x", *type) for type in types]))


def run(program, *arrays):
    return Interpreter(simplify(differentiate(with_masks(program)))).run(arrays)


@pytest.mark.parametrize("primitive", primitives(), ids=lambda each: each.name)
def test_each_primitive_is_complete(primitive):
    assert [each.name for each in primitives()].count(primitive.name) == 1
    assert callable(primitive.accepts) and callable(primitive.shape_rule)
    assert primitive in (Input, Grad, OwnGradient, Convolution) or primitive.numpy is not Primitive.numpy
    has_lowering = lowering.rule.dispatch(primitive) is not lowering.rule.dispatch(Primitive)
    assert has_lowering != (primitive in (Variable, Grad, StopGrad, Checkpoint, OwnGradient, Convolution))


@pytest.mark.parametrize("name", [name for name in elementwise.FUNCTIONS if name not in ("where", "xor")])
def test_each_elementwise_built_in_agrees_between_the_back_ends(device, name):
    operands = ", ".join(elementwise.FUNCTIONS[name][0].split())
    source = f"fn f(x: f32[37], y: f32[37]) -> f32[37] {{ {name}({operands}) }}"
    x, y = np.random.default_rng(0).uniform(0.1, 0.9, (2, 37)).astype("f4")
    got, want = (ricci.lang.loads(source, backend=backend).f(x, y).numpy() for backend in ("ptx", "numpy"))
    np.testing.assert_allclose(got, want, 1e-5)
    assert name in ELEMENTWISE and name in calls.NAMES


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("rows", [":", "2:9"], ids=["whole", "some rows"])
@pytest.mark.parametrize("scores", ["s", "where(iota(13)[None, :] <= iota(11)[:, None], s, -inf)"], ids=["", "causal"])
def test_attention_means_in_numpy_what_the_plain_form_does(reference, dtype, rows, scores):
    source = """
    fn loss<E>(x: (E[2, 11, 8], E[2, 13, 8], E[2, 13, 5])) -> f32 {
        let s = 0.5 * (x.0 @ transpose(x.1));
        sum(sin(f32(softmax(SCORES) @ x.2))[:, ROWS])
    }
    fn f(x: (T[2, 11, 8], T[2, 13, 8], T[2, 13, 5])) -> (f32, (T[2, 11, 8], T[2, 13, 8], T[2, 13, 5])) {
        value_and_grad(loss)(x)
    }""".replace("SCORES", scores).replace("ROWS", rows)
    arrays = tuple(normal(2, *shape, dtype=dtype).astype("f4") for shape in ((11, 8), (13, 8), (13, 5)))
    if rows != ":":
        arrays[0][:, 0] = np.nan  # a query that is not used
    loss, gradients = on_host(ricci.lang.loads(source.replace("T[", "f32[")).f(arrays))
    item = program.check(File("test.ri", source.replace("T[", f"{dtype}["), Path()))["f"]
    fused = calling.compiled(item, {}, tf32=True)
    assert any(node.is_a(Attention) for node in fused.nodes) and not any(node.is_a(Matmul) for node in fused.nodes)
    assert np.isfinite(loss)
    assert_near(Interpreter(fused).run(arrays), [loss, *gradients], 2e-3 if dtype == "f32" else 3e-2)


def small():
    return traced(lambda b, x, y: [b.map("add", b.map("exp", x), y)], ("f32", (2, 3)), ("f32", (2, 3)))


@pytest.mark.parametrize(
    ("position", "changes", "message"),
    [
        (2, {"shape": (3, 2)}, r"gives f32\[3, 2\], but its shape rule says f32\[2, 3\]"),
        (3, {"dtype": "bf16"}, "gives bf16"),
        (3, {"further_results": (Type("f32", ()),)}, "its shape rule says"),
        (2, {"primitive": Add()}, "does not accept"),
        (2, {"primitive": Reshape((7,)), "shape": (7,)}, "does not accept"),
        (2, {"primitive": Slice(1, 2, 2), "shape": (2, 2)}, "does not accept"),
        (2, {"primitive": Slice(1, 2, 0), "shape": (2, 0)}, "empty axis"),
        (2, {"primitive": Transpose((0, 0))}, "does not accept"),
        (2, {"primitive": Result(1)}, "does not accept"),
        (3, {"primitive": Matmul()}, "does not accept"),
        (3, {"primitive": Reshape((2, 3))}, "does not match the signature"),
        (1, {"primitive": Input("y", 0, "f32", (2, 3))}, "not in its place"),
    ],
)
def test_the_verifier_finds_a_wrong_node(position, changes, message):
    damaged = small()
    for name, value in changes.items():
        setattr(damaged.nodes[position], name, value)
    with pytest.raises(verifier.InvalidProgram, match=rf"%{position} = .* from test.ri:1:1, .*{message}"):
        verifier.verify(damaged)


@pytest.mark.parametrize(
    ("order", "message"), [((0, 1, 3, 2), "not before it"), ((0, 1, 2), "not among"), ((0, 1, 2, 2, 3), "twice")]
)
def test_the_verifier_finds_a_wrong_order(order, message):
    whole = small()
    with pytest.raises(verifier.InvalidProgram, match=message):
        verifier.verify(Program(whole.inputs, [whole.nodes[at] for at in order], whole.outputs))


def test_the_tests_verify_what_a_pass_gives():
    class LeavesExp(Pass):
        removes = (Exp,)

    with pytest.raises(verifier.InvalidProgram, match="should have been removed"):
        LeavesExp.run(small())


def test_constants_are_shared_only_if_their_bits_are_equal():
    values = [0.0, -0.0, 0.0, np.nan, float("nan")]
    outputs = simplify(traced(lambda b: [*(b.constant(x, "f32") for x in values), b.constant(0, "bf16")])).outputs
    assert [outputs.index(node) for node in outputs] == [0, 1, 0, 3, 3, 5]


class Call(WithBody):
    """Runs its body once. Its gradient is another call, which runs the body again."""

    name = "call"

    def accepts(self, *inputs):
        return [x.type for x in inputs] == [x.type for x in self.body.inputs]

    def shape_rule(self, *inputs):
        return [x.type for x in self.body.outputs]

    def numpy(self, node):
        body = Interpreter(self.body)
        if node.further_results:
            return lambda *arrays: [np.array(x) for x in body.run(arrays)]
        return lambda *arrays: np.array(body.run(arrays)[0])

    def gradients(self, builder, node, wanted, gs):
        given = {at: g.value for at, g in enumerate(gs) if g}

        def backward(inner, *inputs):
            new = dict(zip(self.body.inputs, inputs, strict=False))
            for each in self.body.nodes[len(new) :]:
                new[each] = inner.add(each.primitive, *(new[x] for x in each.inputs))
            sweep = Sweep(inner, inner.nodes, [inputs[at] for at in wanted])
            for at, g in zip(given, inputs[len(node.inputs) :], strict=True):
                sweep.add(new[self.body.outputs[at]], Gradient(g))
            sweep.run()
            return [sweep.total(inputs[at]).value for at in wanted]

        inputs = [*node.inputs, *given.values()]
        call = builder.add(Call(traced(backward, *(x.type for x in inputs))), *inputs)
        return ((position, Gradient(builder.result(call, at))) for at, position in enumerate(wanted))


def called(builder, function, *inputs):
    node = builder.add(Call(traced(function, *(x.type for x in inputs))), *inputs)
    return [builder.result(node, at) for at in range(len(node.results))]


def gradient_of(builder, function, x, groups=itertools.count()):  # noqa: B008
    variable = builder.add(Variable(next(groups)), x)
    total = builder.reshape(builder.reduce("sum", function(variable), range(len(x.shape))), ())
    return builder.add(Grad(), total, variable)


X = np.array([0.5, -1.5, 2.25], "f4")
VECTOR = "f32", (3,)


def three_results(builder, x):
    """The first is an integer, which must not hide the gradients of the others."""
    return [builder.cast(x, "i32"), builder.map("sin", x), builder.map("multiply", x, x)]


def test_gradients_pass_through_each_result_of_a_body():
    def function(builder, x):
        def value(x):
            whole, sine, square = called(builder, three_results, x)
            again = builder.result(square.inputs[0], 2)  # another node for the same result
            return builder.map(
                "add", builder.map("multiply", sine, builder.cast(whole, "f32")), builder.map("add", square, again)
            )

        return [
            value(x),
            gradient_of(builder, value, x),
            gradient_of(builder, lambda x: gradient_of(builder, value, x), x),
        ]

    whole = np.trunc(X)
    expected = [np.sin(X) * whole + 2 * X * X, np.cos(X) * whole + 4 * X, 4 - np.sin(X) * whole]
    np.testing.assert_allclose(run(traced(function, VECTOR), X), expected, 1e-6)


def test_every_pass_goes_into_nested_bodies():
    def innermost(builder, x, values):
        m = builder.map
        weights = m("exp", m("where", m("greater", x, 0), m("multiply", x, 1), -np.inf))
        return [m("multiply", weights, values), gradient_of(builder, lambda x: m("sin", x), x)]

    nested = traced(lambda b, *xs: called(b, lambda b, *xs: called(b, innermost, *xs), *xs), VECTOR, VECTOR)
    masked, cosine = run(nested, X, np.array([2, np.nan, 3], "f4"))
    np.testing.assert_allclose([masked, cosine], [np.exp(X) * [2, 0, 3], np.cos(X)], 1e-6)
    before, after = ("\n".join(listing(each)) for each in (nested, simplify(differentiate(nested))))
    assert "\n        %2: f32 = constant 0.0" in before and "f32[3], f32[3] = call %0 %1 " in before
    assert "constant 1.0" in before and "constant 1.0" not in after


def test_each_bf16_result_is_rounded():
    @dataclasses.dataclass(frozen=True)
    class Thirds(Primitive):
        name = "thirds"

        def accepts(self, x):
            return True

        def shape_rule(self, x):
            return [Type("f32", x.shape), Type("bf16", x.shape)]

        def numpy(self, node):
            return lambda x: (x / 3, x / 3)

    def function(builder, x):
        return [node := builder.add(Thirds(), x), builder.result(node, 1)]

    assert [x.item() for x in run(traced(function, ("f32", ())), np.float32(1))] == [np.float32(1 / 3), 171 / 512]
    with pytest.raises(Problem, match="`thirds` has no gradient"):
        differentiate(traced(lambda b, x: [gradient_of(b, lambda x: b.add(Thirds(), x), x)], VECTOR))
    with pytest.raises(machine.Unsupported, match="`thirds` at test.ri:1:1 has no GPU lowering"):
        compiler.module_text("f", traced(function, VECTOR), HOPPER)


def test_a_body_cannot_read_a_node_outside_it():
    with pytest.raises(verifier.InvalidProgram, match="same program"):
        traced(lambda b, x: called(b, lambda inner, y: [inner.map("add", x, y)], x), VECTOR)
