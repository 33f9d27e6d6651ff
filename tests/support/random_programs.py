"""Random well-typed programs, which PyTorch works out while they are written."""

import math
from typing import Any, NamedTuple


class Value(NamedTuple):
    text: str
    dims: tuple[str, ...]  # as they are written
    tensor: Any


class RandomProgram:
    """`source` has `both(inputs)`, which gives `loss` and its gradient. The sizes of A, B and C may well be equal.

    `models` adds scans, convolutions, sorting and the like.
    """

    def __init__(self, rng, torch, sizes=(1, 2, 3, 5), length=14, models=False):
        self.rng, self.torch = rng, torch
        self.sizes = {"1": 1, "2": 2, "3": 3, **{name: rng.choice(sizes) for name in "ABC"}}
        self.generator, self.given, self.lines = torch.Generator().manual_seed(rng.getrandbits(32)), [], []
        self.functions, self.models = [], models
        self.values = [self.input(("A", "B", "C"))]
        steps = [self.unary, self.binary, self.binary, self.reduce, self.product, self.turn, self.regroup, self.choose]
        steps += [self.along, self.scan, self.image, self.offset, self.again] * 2 if models else []
        while len(self.values) <= length:
            made = rng.choice(steps)(rng.choice(self.values[-4:]))
            if made and len(made.dims) <= 5 and made.tensor.numel() < 50_000:
                self.lines.append(f"let v{len(self.values)}: f32[{', '.join(made.dims)}] = {made.text};")
                self.values.append(made._replace(text=f"v{len(self.values)}"))
        self.inputs = [value.tensor for value in self.given]
        self.loss = sum(value.tensor.sin().mean() for value in self.values)
        types = "".join(f"f32[{', '.join(value.dims)}], " for value in self.given)
        total = " + ".join(f"mean(sin({value.text}))" for value in self.values)
        self.source = (
            f"fn loss<A, B, C>(x: ({types})) -> f32 {{\n" + "\n".join(self.lines) + f"\n{total}\n}}\n"
            f"fn both<A, B, C>(x: ({types})) -> (f32, ({types})) {{ value_and_grad(loss)(x) }}"
        ) + "".join(self.functions)

    def size(self, dim):
        return math.prod(self.sizes[name] for name in dim.split("*"))

    def input(self, dims):
        tensor = self.torch.randn([*map(self.size, dims)], generator=self.generator, dtype=self.torch.float64)
        self.given.append(Value(f"x.{len(self.given)}", tuple(dims), tensor.requires_grad_()))
        return self.given[-1]

    def like(self, dims):
        known = [value for value in self.values if value.dims == tuple(dims)]
        return self.rng.choice(known) if known and self.rng.random() < 0.7 else self.input(dims)

    def unary(self, x):
        nn = self.torch.nn.functional
        choices = {
            "tanh(#)": self.torch.tanh,
            "-cos(#)": lambda t: -t.cos(),
            "exp(sin(#))": lambda t: t.sin().exp(),
            "log(1 + # * #)": lambda t: (1 + t * t).log(),
            "sqrt(abs(#) + 1 / B)": lambda t: (t.abs() + 1 / self.sizes["B"]).sqrt(),
            "pow(tanh(#), 3)": lambda t: t.tanh() ** 3,
            "relu(# - 0.1)": lambda t: (t - 0.1).relu(),
            "sigmoid(#)": self.torch.sigmoid,
            "gelu(#)": lambda t: nn.gelu(t, approximate="tanh"),
            "# * stop_grad(cos(#))": lambda t: t * t.cos().detach(),
        }
        if self.models:
            choices |= {"erf(#)": self.torch.erf, "silu(#)": nn.silu, "# + 0 * round(#) * floor(#)": lambda t: t}
        if x.dims:
            choices["softmax(#)"] = lambda t: t.softmax(-1)
            choices["normalize(#, 0.1)"] = lambda t: nn.layer_norm(t, t.shape[-1:], eps=0.1)
        text = self.rng.choice(list(choices))
        return Value(text.replace("#", x.text), x.dims, choices[text](x.tensor))

    def binary(self, x):
        dims = [dim if self.rng.random() < 0.8 else "1" for dim in x.dims[self.rng.randint(0, len(x.dims)) :]]
        pair = self.rng.sample([x, self.like(dims)], 2)
        choices = {
            "{0} + {1}": lambda a, b: a + b,
            "{0} - 2 * {1}": lambda a, b: a - 2 * b,
            "{0} * tanh({1})": lambda a, b: a * b.tanh(),
            "{0} / (2 + sin({1}))": lambda a, b: a / (2 + b.sin()),
            "maximum({0}, {1} + 0.1)": lambda a, b: a.maximum(b + 0.1),
            "where({0} < 0.2 & !({1} >= 0.3), {1}, {0})": lambda a, b: b.where((a < 0.2) & (b < 0.3), a),
            "pow(2 + cos({0}), sin({1}))": lambda a, b: (2 + a.cos()) ** b.sin(),
        }
        text = self.rng.choice(list(choices))
        return Value(text.format(*(each.text for each in pair)), x.dims, choices[text](*(each.tensor for each in pair)))

    def reduce(self, x):
        if not x.dims:
            return None
        name, axis, keeps = (
            self.rng.choice(["sum", "mean", "max"]),
            self.rng.randrange(len(x.dims)),
            self.rng.random() < 0.5,
        )
        tensor = getattr(x.tensor, "amax" if name == "max" else name)(axis, keeps)
        text = f"{name}({x.text}, axis = {axis - self.rng.choice([0, len(x.dims)])}, keepdims = {str(keeps).lower()})"
        return Value(text, (*x.dims[:axis], *["1"] * keeps, *x.dims[axis + 1 :]), tensor)

    def product(self, x):
        if not x.dims:
            return None
        columns = self.rng.choice([(), ("A",), ("C",), ("2*B",)])
        batch = x.dims[self.rng.randint(0, len(x.dims)) : -2] if columns else ()
        other = self.like((*batch, x.dims[-1], *columns))
        return Value(f"tanh({x.text} @ {other.text})", x.dims[:-1] + columns, (x.tensor @ other.tensor).tanh())

    def turn(self, x):
        if len(x.dims) < 2:
            return None
        order = self.rng.sample(range(len(x.dims)), len(x.dims))
        return Value(f"transpose({x.text}, {order})", tuple(x.dims[axis] for axis in order), x.tensor.permute(order))

    def regroup(self, x):
        at = self.rng.randrange(len(x.dims) + 1)
        axes = x.dims[at : at + 2]
        middle = axes[0].split("*", 1) + list(axes[1:]) if axes and "*" in axes[0] else ["*".join(axes) or "1"]
        dims = (*x.dims[:at], *middle, *x.dims[at + 2 :])
        return Value(f"reshape({x.text}, [{', '.join(dims)}])", dims, x.tensor.reshape([*map(self.size, dims)]))

    def choose(self, x):
        torch, kind = self.torch, self.rng.choice(["stack", "concat", "index", "gather"])
        axis = self.rng.randrange(len(x.dims) + (kind == "stack") or 1)
        before, after, other = x.dims[:axis], x.dims[axis + 1 :], self.like(x.dims)
        if kind == "stack" or not x.dims:
            tensor = torch.stack([x.tensor, other.tensor], axis)
            return Value(f"stack([{x.text}, {other.text}], {axis})", (*before, "2", *x.dims[axis:]), tensor)
        if kind == "concat":
            tensor = torch.cat([other.tensor, x.tensor], axis)
            return Value(f"concat([{other.text}, {x.text}], {axis})", (*before, f"2*{x.dims[axis]}", *after), tensor)
        if kind == "index":
            index = self.rng.choice([0, -1])
            return Value(f"{x.text}[{':, ' * axis}{index}]", before + after, x.tensor.select(axis, index))
        tensor = x.tensor.index_select(axis, torch.arange(2 * self.sizes["C"]) * 3 % x.tensor.shape[axis])
        return Value(f"gather({x.text}, iota(2*C) * 3 % ({x.dims[axis]}), {axis})", (*before, "2*C", *after), tensor)

    def along(self, x):
        if not x.dims:
            return None
        axis = self.rng.randrange(len(x.dims))
        if self.rng.random() < 0.5:
            return Value(f"sin(cumsum({x.text}, {axis}))", x.dims, x.tensor.cumsum(axis).sin())
        # Near ties would be ordered by rounding, so the keys are an input.
        keys, dims = self.input(x.dims), (*x.dims[:axis], "1", *x.dims[axis + 1 :])
        if self.rng.random() < 0.5:
            return Value(f"{x.text} * sort({keys.text}, {axis})", x.dims, x.tensor * keys.tensor.sort(axis)[0])
        return Value(f"top_k({keys.text}, 1, {axis}).0", dims, keys.tensor.topk(1, axis)[0])

    def offset(self, x):
        if not x.dims:
            return None
        axis = self.rng.randrange(len(x.dims))
        at, dims = self.rng.randrange(x.tensor.shape[axis]), (*x.dims[:axis], "1", *x.dims[axis + 1 :])
        if self.rng.random() < 0.5:
            return Value(f"slice({x.text}, {at}, 1, {axis})", dims, x.tensor.narrow(axis, at, 1))
        part = self.like(dims)
        return Value(
            f"update({x.text}, {part.text}, {at}, {axis})",
            x.dims,
            x.tensor.slice_scatter(part.tensor, axis, at, at + 1),
        )

    def define(self, parameters, result, body):
        """Gives the new function's name, with its generics."""
        declared = ", ".join(f"{name}: f32[{', '.join(dims)}]" for name, dims in parameters.items())
        self.functions.append(f"\nfn f{len(self.functions)}<A, B, C>({declared}) -> {result} {{ {body} }}")
        return f"f{len(self.functions) - 1}<A = A, B = B, C = C>"

    def scan(self, x):
        if len(x.dims) < 2 or len(x.tensor) > 20:
            return None
        row, is_reversed = x.dims[1:], self.rng.random() < 0.3
        start, w, type = self.like(row), self.like(row[-1:] * 2), f"f32[{', '.join(row)}]"
        choices = {
            "tanh(h @ w / 9 + x)": lambda h, x: (h @ w.tensor / 9 + x).tanh(),
            "where(x > 0.1, sin(h), x * w[0])": lambda h, x: h.sin().where(x > 0.1, x * w.tensor[0]),
            "softmax(x @ transpose(w) / 9) - h / 2": lambda h, x: (x @ w.tensor.T / 9).softmax(-1) - h / 2,
        }
        text, h, rows = self.rng.choice(list(choices)), start.tensor, []
        for each in x.tensor.flip(0) if is_reversed else x.tensor:
            rows.append(h * (h := choices[text](h, each)))
        turn = self.define({"h": row, "x": row, "w": w.dims}, f"({type}, {type})", f"let y = {text}; (y, h * y)")
        call = f"scan({turn}, reverse = {str(is_reversed).lower()})({start.text}, {x.text}, {w.text})"
        if self.rng.random() < 0.3:
            return Value(f"{call}.0", row, h)
        return Value(f"{call}.1", x.dims, self.torch.stack(rows[:: -1 if is_reversed else 1]))

    def again(self, x):
        """Some other step, in a checkpoint."""
        made = self.rng.choice([self.unary, self.reduce, self.turn])(x._replace(text="x"))
        if not made:
            return None
        function = self.define({"x": x.dims}, f"f32[{', '.join(made.dims)}]", f"sin({made.text})")
        return Value(f"checkpoint({function})({x.text})", made.dims, made.tensor.sin())

    def image(self, x):
        if len(x.dims) not in (3, 4):
            return None
        nn, dims, gap = self.torch.nn.functional, ("1", *x.dims)[-4:], self.rng.choice([1, 2])
        text, image = (
            x.text + "[None]" * (len(x.dims) == 3),
            x.tensor.reshape([*map(self.size, dims)]).permute(0, 3, 1, 2),
        )
        if self.rng.random() < 0.3:
            pooled = nn.avg_pool2d(nn.pad(image, (1, 1, 1, 1)), 3, 1)
            return Value(f"avg_pool({text}, 3, 1, 1)", dims, pooled.permute(0, 2, 3, 1))
        groups, inputs, outputs = self.rng.choice([("1", dims[3], "C"), (dims[3], "1", dims[3])])
        w, halves = self.input((outputs, "3", "3", inputs)), [dim.startswith("2*") for dim in dims[1:3]]
        stride, places = [1 + half for half in halves], [dim.removeprefix("2*") for dim in dims[1:3]]
        result = nn.conv2d(image, w.tensor.permute(0, 3, 1, 2), None, stride, gap, gap, self.size(groups)) / 9
        text = f"tanh(conv2d({text}, {w.text}, {stride}, {gap}, {gap}, {groups}) / 9)"
        return Value(text, (dims[0], *places, outputs), result.permute(0, 2, 3, 1).tanh())
