"""Folds constants, shares what is computed twice, and drops what is not needed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ricci.lang.frontend.diagnostics import TooLarge
from ricci.lang.ir import evaluate
from ricci.lang.ir.ssa import Builder, Node, Program, Shape


def _value(node: Node) -> Any:
    return node.attributes[0] if node.primitive == "constant" else None


class _Simplifier(Builder):
    """Rewrites each node as it is added. No rule adds work for NaN or infinity to get lost in, as `0 * x` would."""

    def __init__(self, program: Program) -> None:
        super().__init__(program.nodes[0].span)
        self.known: dict[tuple[Any, ...], Node] = {}

    def add(self, primitive: str, inputs: Sequence[Node], dtype: str, shape: Shape, *attributes: Any) -> Node:
        if primitive == "input":  # two may have the same name, as the keys "a.b" and "a", "b" do
            return super().add(primitive, inputs, dtype, shape, *attributes)
        if simpler := self.rewritten(Node(primitive, tuple(inputs), attributes, dtype, shape, self.span)):
            return simpler
        key = primitive, *inputs, dtype, shape, repr(attributes)  # repr tells -0.0 from 0.0
        if key not in self.known:
            self.known[key] = super().add(primitive, inputs, dtype, shape, *attributes)
        return self.known[key]

    def rewritten(self, node: Node) -> Node | None:
        if not node.inputs:
            return None
        x = node.inputs[0]
        is_uniform = x.primitive == "broadcast" and not x.inputs[0].shape
        match node.primitive:
            case "variable" | "stop_grad":
                return x
            case "map":
                return self.rewritten_map(node)
            case "reshape" | "transpose" | "slice" if is_uniform:
                return self.broadcast(x.inputs[0], node.shape) if node.shape else x.inputs[0]
            case "reshape" if not x.shape:
                return self.add("broadcast", [x], x.dtype, node.shape)
            case "reshape" if x.primitive == "reshape":
                return self.reshape(x.inputs[0], node.shape)
            case "broadcast" if x.primitive == "broadcast":
                return self.broadcast(x.inputs[0], node.shape)
            case "transpose" if x.primitive == "transpose":
                return self.transpose(x.inputs[0], [x.attributes[0][axis] for axis in node.attributes[0]])
        return None

    def rewritten_map(self, node: Node) -> Node | None:
        function, inputs = node.function, node.inputs
        values = [_value(each) for each in inputs]
        if None not in values and function != "tf32":  # which only a GPU works out
            return self.constant(evaluate.constant_of(node), node.dtype)
        if any(each.primitive == "broadcast" for each in inputs):  # a map stretches its operands itself
            narrow = [each.inputs[0] if each.primitive == "broadcast" else each for each in inputs]
            result = self.cast(narrow[0], node.dtype) if function == "cast" else self.map(function, *narrow)
            return self.broadcast(result, node.shape)
        match function, *values:
            case ("multiply" | "divide" | "pow", _, 1):
                return inputs[0]
            case ("multiply", 1, _):
                return inputs[1]
            case ("where", bool(condition), _, _):
                return self.broadcast(inputs[2 - condition], node.shape)
            case ("where", _, True, False) if node.dtype == "bool" and inputs[0].shape == node.shape:
                return inputs[0]
            case ("where", _, _, _) if inputs[1].function == "where" and inputs[1].inputs[0] is inputs[0]:
                return self.broadcast(self.map("where", inputs[0], inputs[1].inputs[1], inputs[2]), node.shape)
            case ("negative", _) if inputs[0].function == "negative":
                return inputs[0].inputs[0]
            case ("add", _, _) if inputs[1].function == "negative":
                return self.map("subtract", inputs[0], inputs[1].inputs[0])
            case ("pow", _, 2):
                return self.map("multiply", inputs[0], inputs[0])
            case ("pow", _, 3) if node.dtype != "bf16":
                return self.map("multiply", self.map("multiply", inputs[0], inputs[0]), inputs[0])
        return None


def simplify(program: Program) -> Program:
    if not program.nodes:
        return program
    builder, new = _Simplifier(program), dict[Node, Node]()
    try:
        for node in program.nodes:
            builder.span = node.span
            new[node] = builder.copy(node, [new[each] for each in node.inputs])
    except TooLarge as error:
        raise error.at(builder.span) from None
    return Program(builder.nodes, [new[each] for each in program.outputs]).pruned()
