"""Mistakes in a program, and how they are shown."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence

from ricci._base.wording import counted, printable, suggestion
from ricci.errors import CompileError
from ricci.lang.frontend import limits
from ricci.lang.frontend.source import Span

Note = tuple[str, Span]
MAX_SHOWN = 50
_LINE_WIDTH, _MESSAGE_WIDTH = 160, 600
_RED, _GREEN, _BLUE, _BOLD = "1;31", "1;32", "1;34", "1"


class Problem(Exception):
    def __init__(self, message: str, span: Span, hint: str = "", notes: Sequence[Note] = ()) -> None:
        self.message, self.span, self.hint, self.notes = message, span, hint, notes


class AlreadyReported(Exception):
    """What is being checked uses something that has a problem of its own."""


class TooLarge(Exception):
    """A limit was passed. Whoever catches this knows the place."""

    def at(self, span: Span) -> Problem:
        return Problem(self.args[0], span, self.args[1])


class ProgramError(CompileError):
    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = problems
        super().__init__(self.text(coloured=False))
        self.log = str(self)

    def text(self, coloured: bool) -> str:
        reports = [_render(problem, coloured) for problem in self.problems[:MAX_SHOWN]]
        if len(self.problems) > 1:
            cut = f", of which these are the first {MAX_SHOWN}" if len(self.problems) > MAX_SHOWN else ""
            reports.append(f"{counted(len(self.problems), 'error')}{cut}.")
        return "\n\n".join(reports)

    def __reduce__(self) -> tuple[type[CompileError], tuple[str, str]]:
        return CompileError, (self.log, self.log)


def nearest(wrong: str, choices: Iterable[str], otherwise: str) -> str:
    """A hint for a name that is not known."""
    names = list(choices)
    same_letters = [name for name in names if name.lower() == wrong.lower()]
    if same_letters:
        return f"Did you mean `{same_letters[0]}`?"
    return suggestion(wrong[:100], names[:2000]).strip().replace("'", "`") or otherwise


def too_deep(span: Span) -> Problem:
    return Problem(f"this is nested more than {limits.NESTING} deep", span, "Name a part of it with `let`.")


def too_many_operations() -> TooLarge:
    message = f"this takes over {limits.OPERATIONS:,} operations, or {limits.STEPS:,} steps, once inlined and unrolled"
    return TooLarge(message, "Work on whole tensors, or move a loop to Python.")


def excerpt(span: Span) -> str:
    return "\n".join(_excerpt(span, "^", _RED, len(str(span.line)), coloured=False))


def _paint(text: str, colour: str, coloured: bool) -> str:
    return f"\033[{colour}m{text}\033[0m" if coloured else text


def _shown(text: str) -> str:
    return printable(text.replace("\t", "    "))


def _sentence(text: str) -> str:
    return _shown(text[:_MESSAGE_WIDTH]) + ("..." if len(text) > _MESSAGE_WIDTH else "")


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(each) else 1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


def _excerpt(span: Span, mark: str, colour: str, margin: int, coloured: bool) -> list[str]:
    line, start = span.line_text, span.column - 1
    skipped = max(start - _LINE_WIDTH // 2, 0) if len(line) > _LINE_WIDTH else 0
    line, start = line[skipped : skipped + _LINE_WIDTH], start - skipped
    marks = mark * max(_width(_shown(line[start : start + span.end - span.start])), 1)
    return [
        f"{'':{margin}}{_paint('-->', _BLUE, coloured)} {_shown(str(span))}",
        f"{_paint(f'{span.line:{margin}} |', _BLUE, coloured)} {_shown(line)}".rstrip(),
        f"{'':{margin}} {_paint('|', _BLUE, coloured)} {' ' * _width(_shown(line[:start]))}"
        + _paint(marks, colour, coloured),
    ]


def _render(problem: Problem, coloured: bool) -> str:
    margin = max(len(str(span.line)) for span in (problem.span, *(span for _, span in problem.notes)))
    lines = [_paint("error", _RED, coloured) + _paint(f": {_sentence(problem.message)}", _BOLD, coloured)]
    lines += _excerpt(problem.span, "^", _RED, margin, coloured)
    for text, span in problem.notes:
        lines += f"{_paint('note', _GREEN, coloured)}: {_sentence(text)}", *_excerpt(span, "-", _BLUE, margin, coloured)
    if problem.hint:
        lines.append(f"{_paint('hint', _GREEN, coloured)}: {_sentence(problem.hint)}")
    return "\n".join(lines)
