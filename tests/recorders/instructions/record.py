"""Records every form's answers on the current GPU."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import ricci
from recorders.instructions import forms, recording, runner


def problem(outcome):
    if not outcome.refusal and any(np.all(column.view(np.uint8) == runner.UNWRITTEN) for column in outcome.outputs):
        return "the kernel wrote nothing"
    return outcome.refusal


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help=f"the file to write; the tests read {recording.H100.name}")
    path = parser.parse_args().output
    device = ricci.device()
    if device.is_reference:
        return "The reference device is what the recording checks. Record on a GPU."
    path.parent.mkdir(parents=True, exist_ok=True)

    outcomes = []
    try:
        with device:
            for name in forms.FAMILIES:
                start = time.perf_counter()
                outcomes.extend(runner.run(forms.family(name)))
                print(f"{name}: {len(forms.family(name))} forms, {time.perf_counter() - start:.1f} s", flush=True)
    finally:
        # Time on a GPU is dear, so whatever was answered is kept.
        good = [outcome for outcome in outcomes if not problem(outcome)]
        recording.save(path, good, device.name)
        print(f"{path}: {len(good)} of {len(forms.every_form())} forms on {device.name}, {path.stat().st_size} bytes")
    return "\n".join(f"{outcome.form.name}: {problem(outcome)}" for outcome in outcomes if problem(outcome)) or 0


if __name__ == "__main__":
    sys.exit(main())
