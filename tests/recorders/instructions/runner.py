"""Runs forms on the current device."""

from typing import NamedTuple

import numpy as np

import ricci
from recorders.instructions.forms.form import Form
from recorders.instructions.kernel import BLOCK, CELL, Kernel, kernels

UNWRITTEN = 0xA5


class Outcome(NamedTuple):
    form: Form  # Has the name and the inputs.
    outputs: tuple = ()  # A column of bits for each result.
    refusal: str = ""


def run(forms):
    """Yields an outcome for each form, though not in their order."""
    for kernel in kernels(forms):
        yield from _run(kernel)


def _run(kernel):
    try:
        output = _launch(kernel)
    except (ricci.RicciError, NotImplementedError) as error:
        if len(kernel.forms) == 1:
            return [Outcome(kernel.forms[0], refusal=f"{type(error).__name__}: {error}")]
        # Alone, the forms at fault are named, and the others still get their answers.
        return [outcome for form in kernel.forms for outcome in _run(Kernel([form]))]
    except Exception as error:
        raise RuntimeError(f"in the kernel of {'; '.join(form.name for form in kernel.forms)}") from error
    return list(map(Outcome, kernel.forms, kernel.unpack(output)))


def _launch(kernel):
    with (
        ricci.load(kernel.ptx) as module,
        ricci.array(kernel.inputs) as inputs,
        ricci.array(np.full(kernel.output_size, UNWRITTEN, np.uint8)) as outputs,
        ricci.zeros(kernel.threads * CELL, "uint8") as cells,
    ):
        module["forms"][kernel.threads // BLOCK, BLOCK](inputs, outputs, cells)
        return outputs.numpy()
