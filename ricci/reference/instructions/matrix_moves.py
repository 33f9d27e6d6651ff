"""Moves of 8x8 matrices, which Triton also uses just to change a tensor's layout."""

from __future__ import annotations

from ricci.reference.decoder.forms import Form
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.decoder.types import B32
from ricci.reference.instructions.memory import take_space

_ROW_ELEMENTS = 8


def _take_shape(form: Form) -> None:
    for word in ("sync", "aligned", "m8n8"):
        form.need(word)
    form.type("b16")


@rule("ldmatrix stmatrix")
def load_or_store(code: Routine, form: Form) -> None:
    _take_shape(form)
    count, transpose, space = int(form.need("x1", "x2", "x4")[1]), bool(form.take("trans")), take_space(form)
    loads = form.opcode == "ldmatrix"
    first, second = form.operands(2)
    data, address = (first, second) if loads else (second, first)
    base, immediates = code.address(address, space)
    slots = code.elements(data, count, B32, written=loads)
    code.emit(form.opcode, code.constant(-1), base, *slots, immediates=[*immediates, _ROW_ELEMENTS, transpose])


@rule("movmatrix")
def transpose(code: Routine, form: Form) -> None:
    _take_shape(form)
    form.need("trans")
    result, source = form.operands(2)
    code.emit("movmatrix", code.constant(-1), code.write(result, B32), code.read(source, B32))
