"""Says how outcomes differ from a recording."""

import numpy as np

from recorders.instructions import leeway


def hexadecimal(columns, row):
    return " ".join(f"{int(column[row]):0{2 * column.itemsize}x}" for column in columns)


def difference(outcome, recording, limit=4):
    """What is wrong with an outcome, in at most `limit` rows; empty if nothing is."""
    form, got, refusal = outcome
    if refusal:
        return f"{form.name}: refused with {refusal}"
    want = recording.answer(form)
    if want is None:
        return f"{form.name}: not recorded with these operands. Run tests/recorders/instructions/record.py on an H100."
    wrong = np.flatnonzero(~leeway.acceptable(form, got, want))
    if not wrong.size:
        return ""
    # Neighbouring rows tend to share a cause, so the sample is spread out.
    shown = wrong[:: -(-wrong.size // limit)]
    lines = [
        f"  [{row:3}] {hexadecimal(form.inputs, row)}  got {hexadecimal(got, row)}  want {hexadecimal(want, row)}"
        for row in shown
    ]
    return "\n".join([f"{form.name}: {wrong.size} of {form.threads} differ", *lines])


def differences(outcomes, recording, limit=4):
    """The whole report; empty if all is well."""
    found = [difference(outcome, recording, limit) for outcome in outcomes]
    wrong = [each for each in found if each]
    return "\n".join([f"{len(wrong)} of {len(found)} forms are wrong", *wrong]) if wrong else ""
