"""Turns tokens into a tree. After a mistake it goes on at the next statement or definition."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from ricci.lang.frontend import limits, syntax
from ricci.lang.frontend.diagnostics import AlreadyReported, Problem, nearest, too_deep
from ricci.lang.frontend.lexer import Token, tokens
from ricci.lang.frontend.source import File, Span
from ricci.lang.frontend.syntax import Node

T = TypeVar("T")
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_LEVELS = (("|",), ("&",), COMPARISONS, ("<<", ">>"), ("+", "-"), ("*", "/", "%", "@"))
_LEVEL_OF = {operator: level for level, operators in enumerate(_LEVELS) for operator in operators}
_ARITHMETIC = _LEVEL_OF["+"]
_LOOKAHEAD = 100  # tokens, so that a long list of comparisons takes linear time
_ITEMS = ("fn", "struct", "const", "import")
_NO_MUTATION = "Nothing can be changed. Bind the name again with `let`, or carry it with `for ... with h = start`."
# Habits from other languages.
_HINTS = {
    **dict.fromkeys(("=", "+=", "-=", "*=", "/=", "mut"), _NO_MUTATION),
    **dict.fromkeys(("if", "else"), "Choose between values with `where(condition, a, b)`."),
    "**": "Write `pow(a, b)`.",
    "^": "Write `pow(a, b)`, or `xor(a, b)`.",
    "return": "A block's value is its last expression, with no `return` and no `;`.",
    "while": "Repeat a fixed number of times with `for i in 0..n with h = start { ... }`.",
    "as": "Write a cast as `f32(x)`.",
    "#": "Comments start with `//`.",
    "def": "A function starts with `fn`.",
    "and": "Write `&`.",
    "or": "Write `|`.",
}


def parse(file: File, problems: list[Problem]) -> list[syntax.Import | syntax.Definition]:
    if len(file.text) > limits.SOURCE_BYTES:
        message = f"this file has over {limits.SOURCE_BYTES:,} characters"
        problems.append(Problem(message, Span(file, 0, 0), "Split it, and `import` the parts."))
        return []
    return _Parser(tokens(file), problems).items()


class _Parser:
    def __init__(self, tokens: list[Token], problems: list[Problem]) -> None:
        self.tokens, self.problems = tokens, problems
        self.at = self.depth = 0
        self.in_type = False  # where `<` opens generics
        self.before_body = False  # where `{` does not open a struct

    def peek(self, ahead: int = 0) -> Token:
        return self.tokens[min(self.at + ahead, len(self.tokens) - 1)]

    def take(self, *kinds: str) -> Token | None:
        token = self.tokens[self.at]
        if token.kind not in kinds:
            return None
        self.at += 1
        return token

    def need(self, kind: str, what: str = "", hint: str = "") -> Token:
        if token := self.take(kind):
            return token
        raise self.unexpected(what or f"`{kind}`", hint)

    def unexpected(self, what: str, hint: str = "") -> Problem:
        token, before = self.peek(), self.tokens[max(self.at - 1, 0)]
        if token.kind == "unclosed":
            return Problem("this comment never ends", token.span, "Close it with `*/`.")
        found = "the end of the file" if token.kind == "end" else f"`{token.text[:40]}`"
        if token.kind == "stray" and not token.text.isascii():
            found = f"the character U+{ord(token.text):04X}"
        hint = _HINTS.get(token.text) or (before.kind == "name" and _HINTS.get(before.text)) or hint
        is_missing_at_end = what == "`;`" and token.span.line > before.span.line
        span = before.span._replace(start=before.span.end) if is_missing_at_end else token.span
        return Problem(f"expected {what}, found {found}", span, hint)

    def since(self, start: Span) -> Span:
        return start.to(self.tokens[self.at - 1].span)

    def deeper(self) -> None:
        self.depth += 1
        if self.depth > limits.NESTING:
            raise too_deep(self.peek().span)

    def separated(self, item: Callable[[], T], close: str, in_type: bool | None = None) -> list[T]:
        outer = self.in_type, self.before_body
        self.in_type, self.before_body = self.in_type if in_type is None else in_type, False
        items = []
        while not self.closes(close):
            items.append(item())
            if not self.take(","):
                if not self.closes(close):
                    raise self.unexpected(f"`,` or `{close}`")
                break
        self.in_type, self.before_body = outer
        return items

    def closes(self, mark: str) -> bool:
        token = self.peek()
        if mark == ">" and token.kind == ">=":
            self.tokens[self.at] = Token("=", "=", token.span._replace(start=token.span.start + 1))
            return True
        return bool(self.take(mark))

    def items(self) -> list[syntax.Import | syntax.Definition]:
        items = []
        while self.peek().kind != "end":
            start, self.depth, self.in_type, self.before_body = self.at, 0, False, False
            try:
                items.append(self.item())
            except (Problem, AlreadyReported) as problem:
                self.problems += [problem] if isinstance(problem, Problem) else []
                self.at = max(self.at, start + 1)
                while not self.is_at_item():
                    self.at += 1
        return items

    def is_at_item(self) -> bool:
        return (
            self.peek().kind in (*_ITEMS, "end") or self.is_at_word("extern", "fn") or self.is_at_word("type", "name")
        )

    def is_at_word(self, word: str, following: str) -> bool:
        """For a word that is not reserved, and so is known by the kind of token that follows it."""
        return (self.peek().kind, self.peek().text, self.peek(1).kind) == ("name", word, following)

    def item(self) -> syntax.Import | syntax.Definition:
        is_extern = self.is_at_word("extern", "fn") and self.take("name")
        keyword = self.take("name") if self.is_at_word("type", "name") else self.take(*_ITEMS)
        if keyword is None:
            hint = nearest(self.peek().text, _ITEMS, "A file holds only those, at its top level.")
            raise self.unexpected("`fn`, `struct`, `const` or `import`", hint)
        if keyword.kind == "import":
            path = self.take("name") or self.need("string", "a file's name in quotes")
            self.need(";", hint='Write `import "file.ri";`.')
            return syntax.Import(path.span, path.text[1:-1] if path.kind == "string" else f"{path.text}.ri")
        name = self.need("name", "a name")
        definition = syntax.Definition(name.span, keyword.text, name.text, [], [], None, None)
        if keyword.kind == "const":
            definition.type = self.type() if self.take(":") else None
            self.need("=")
            definition.body = self.expression()
            self.need(";")
            return definition
        definition.generics = self.separated(self.generic, ">") if self.take("<") else []
        if keyword.text == "type":
            self.need("=", hint="Write `type Name = f32[4];`.")
            definition.type = self.type()
            self.need(";")
            return definition
        if keyword.kind == "struct":
            self.need("{")
            definition.members = self.separated(self.member, "}")
            self.take(";")
            return definition
        self.need("(")
        definition.members = self.separated(self.parameter, ")")
        self.need("->", "`->` and the result's type", "Every function says what it returns, as in `-> f32[B, 10]`.")
        definition.type = self.type()
        if self.take("with"):
            if not self.is_at_word("grad", "name"):
                raise self.unexpected("`grad` and a function's name", "Write `with grad f_grad`.")
            self.at += 1
            definition.gradient = self.name()
        if is_extern:
            self.need(";", hint="An `extern fn` has no body. Its kernels come from `load(path, externs=...)`.")
        else:
            definition.body = self.block()
        return definition

    def name(self, what: str = "a name") -> syntax.Name:
        token = self.need("name", what)
        return syntax.Name(token.span, token.text, [])

    def generic(self) -> syntax.Name | syntax.Range:
        dots, name = self.take(".."), self.name()
        if self.peek().kind == ":":
            raise self.unexpected("`,` or `>`", "Leave the bound out. A generic's kind follows from how it is used.")
        return syntax.Range(self.since(dots.span), None, name, True) if dots else name

    def member(self) -> syntax.Binding:
        name = self.name()
        self.need(":", "`:` and a type")
        type = self.type()
        return syntax.Binding(self.since(name.span), name, type, None)

    def parameter(self) -> syntax.Binding:
        parameter = self.member()
        parameter.value = self.expression() if self.take("=") else None
        return parameter

    def type(self) -> Node:
        outer = self.in_type, self.before_body
        self.in_type = self.before_body = True
        type = self.expression()
        self.in_type, self.before_body = outer
        return type

    def pattern(self) -> Node:
        opening = self.take("(")
        if opening is None:
            return self.name()
        self.deeper()
        items = self.separated(self.pattern, ")")
        self.depth -= 1
        return self.grouped(opening, items)

    def grouped(self, opening: Token, items: list[Node]) -> Node:
        if len(items) == 1 and self.tokens[self.at - 2].kind != ",":
            items[0].span = items[0].span if isinstance(items[0], syntax.Name) else self.since(opening.span)
            return items[0]
        return syntax.TupleOf(self.since(opening.span), items)

    def binding(self) -> syntax.Binding:
        pattern = self.pattern()
        type = self.type() if self.take(":") else None
        self.need("=")
        return syntax.Binding(pattern.span, pattern, type, self.expression())

    def block(self) -> syntax.Block:
        opening, lets, depth = self.need("{"), [], self.depth
        outer, self.in_type, self.before_body = (self.in_type, self.before_body), False, False
        while self.take("let"):
            try:
                lets.append(self.binding())
                self.need(";")
            except Problem as problem:
                if depth:
                    raise
                self.problems.append(problem)
                self.depth, self.in_type, self.before_body = 0, False, False
                self.skip_to_next_let()
        if self.peek().kind == "}":
            raise self.unexpected("the block's value", "End the block with an expression that has no `;`.")
        result = self.expression()
        hint = "Only `let` may come before a block's value, which has no `;`."
        self.need("}", hint=_NO_MUTATION if isinstance(result, syntax.For) else hint)
        self.in_type, self.before_body = outer
        return syntax.Block(self.since(opening.span), lets, result)

    def skip_to_next_let(self) -> None:
        """In a function's own block, which its indentation tells from the blocks inside it."""
        earlier = (token for token in map(self.tokens.__getitem__, range(self.at - 1, -1, -1)) if token.kind == "let")
        column = next(earlier).span.column
        while not (self.peek().kind == "let" and self.peek().span.column == column):
            if self.is_at_item():
                raise AlreadyReported
            self.at += 1

    def expression(self) -> Node:
        self.deeper()
        node = self.chain(_ARITHMETIC if self.in_type else 0)
        self.depth -= 1
        return node

    def operator(self) -> Token:
        """The next token. A shift is two, since `>>` may also close two lists of generics."""
        first, second = self.peek(), self.peek(1)
        if first.kind == second.kind in ("<", ">") and first.span.end == second.span.start:
            return Token(2 * first.kind, 2 * first.text, first.span.to(second.span))
        return first

    def chain(self, lowest: int) -> Node:
        first, operations = self.operand(), list[syntax.Operation]()
        while (level := _LEVEL_OF.get((operator := self.operator()).kind, -1)) >= lowest:
            if operator.kind in COMPARISONS and operations and operations[-1].operator in COMPARISONS:
                hint = "Join two comparisons with `&`. To give a generic, name it, as in `attend<H = 4>(x)`."
                raise Problem("comparisons cannot be chained", operator.span, hint)
            self.at += 2 if operator.kind in ("<<", ">>") else 1
            self.deeper()
            operations.append(syntax.Operation(operator.span, operator.kind, self.chain(level + 1)))
            self.depth -= 1
        return syntax.Chain(self.since(first.span), first, operations) if operations else first

    def operand(self) -> Node:
        if operator := self.take("-", "!"):
            self.deeper()
            operand = self.operand()
            self.depth -= 1
            return syntax.Unary(self.since(operator.span), operator.kind, operand)
        node = self.primary()
        while mark := self.take("(", "[", "."):
            if mark.kind == "(":
                arguments = self.separated(self.argument, ")", in_type=False)
                node = syntax.Call(self.since(node.span), node, arguments)
            elif mark.kind == "[":
                items = self.separated(self.range, "]")
                node = syntax.Index(self.since(node.span), node, items)
            else:
                part = self.take("number") or self.need("name", "a field's name")
                node = syntax.Field(self.since(node.span), node, syntax.Name(part.span, part.text, []))
        return node

    def argument(self) -> syntax.Argument:
        start, name = self.peek(), None
        if start.kind == "name" and self.peek(1).kind == "=":
            name, self.at = start.text, self.at + 2
        value = self.expression()
        return syntax.Argument(self.since(start.span), name, value)

    def range(self) -> Node:
        first = self.peek().span
        start = None if self.peek().kind in (":", "..") else self.expression()
        mark = self.take(":", "..")
        if start and not mark:
            return start
        stop = None if self.peek().kind in (",", "]", ":") else self.expression()
        if self.peek().kind == ":":
            raise self.unexpected("`,` or `]`", "Slices have no step. Split the axis with `reshape`, and index that.")
        return syntax.Range(self.since(first), start, stop, mark is not None and mark.kind == "..")

    def primary(self) -> Node:
        token = self.peek()
        if token.kind == "{" and not self.in_type:
            return self.block()
        if self.take("number"):
            return _number(token)
        if self.take("("):
            return self.grouped(token, self.separated(self.expression, ")"))
        if self.take("["):
            return self.list(token)
        if self.take("for"):
            return self.loop(token)
        name = self.name("a type" if self.in_type else "an expression")
        if self.peek().kind == "<" and self.opens_generics():
            self.at += 1
            name.generics = self.separated(self.generic_argument, ">", in_type=True)
            name.span = self.since(name.span)
        if self.before_body or not self.take("{"):
            return name
        fields = self.separated(self.field, "}")
        return syntax.StructOf(self.since(name.span), name, fields)

    def opens_generics(self) -> bool:
        """For a `<` after a name. It is no comparison if its `>` has no right side, as in `zeros(Moments<C>)`."""
        if self.in_type or (self.peek(1).kind, self.peek(2).kind) == ("name", "="):
            return True
        angles = brackets = 0
        for ahead in range(_LOOKAHEAD):
            kind = self.peek(ahead).kind
            brackets += (kind in ("(", "[")) - (kind in (")", "]"))
            if brackets < 0 or kind in ("{", "}", "end") or (kind == ";" and not brackets):
                break
            angles += 0 if brackets else (kind == "<") - (kind == ">")
            if not angles:
                return self.peek(ahead + 1).kind in (")", ",", ";")
        return False

    def generic_argument(self) -> syntax.Argument:
        if self.peek().kind != "..":
            return self.argument()
        pack = self.generic()
        return syntax.Argument(pack.span, None, syntax.ListOf(pack.span, [pack]))

    def field(self) -> syntax.Argument:
        name = self.name("a field's name")
        return syntax.Argument(name.span, name.name, self.expression() if self.take(":") else name)

    def list(self, opening: Token) -> Node:
        outer, self.before_body = self.before_body, False
        items = [] if self.peek().kind == "]" else [self.range()]
        self.before_body = outer
        if items and self.take(";"):
            count = self.expression()
            self.need("]")
            return syntax.Repeat(self.since(opening.span), items[0], count)
        if self.take(","):
            items += self.separated(self.range, "]")
        else:
            self.need("]", "`,` or `]`", "To make a list from a list, write `for item in items { ... }`.")
        return syntax.ListOf(self.since(opening.span), items)

    def loop(self, keyword: Token) -> Node:
        self.deeper()
        pattern = self.pattern()
        self.need("in")
        outer, self.before_body = self.before_body, True
        over = self.range()
        carried = self.binding() if self.take("with") else None
        self.before_body = outer
        if (self.peek().kind, self.peek(1).kind) == ("{", "name") and self.peek(2).kind in (":", ","):
            hint = "Put the struct in parentheses, as in `with s = (State { h, c })`."
            raise Problem("this `{` starts the loop's body, not a struct", self.peek().span, hint)
        body = self.block()
        self.depth -= 1
        return syntax.For(self.since(keyword.span), pattern, over, carried, body)


def _number(token: Token) -> syntax.Number:
    text = token.text.replace("_", "")
    try:
        if text.startswith("0x") and len(text) <= 18:
            return syntax.Number(token.span, int(text, 16))
        is_whole = text.isdigit() and len(text) <= 19 and int(text) < 2**63
        return syntax.Number(token.span, int(text) if is_whole else float(text))
    except ValueError:
        hint = "Write it like `12`, `0xff`, `0.5` or `1e-3`. It takes the type beside it, or a cast's, as in `f32(1)`."
        raise Problem(f"`{text[:40]}` is not a number", token.span, hint) from None
