"""Runs the recorded cases in tests/corpus."""

import json
from pathlib import Path

import numpy as np

import ricci

DIRECTORY = Path(__file__).parents[1] / "corpus"
CASES = {case["name"]: case for case in json.loads((DIRECTORY / "cases.json").read_text())}


def check(case, module, to_device=ricci.array, to_host=ricci.Array.numpy):
    recorded = np.load(DIRECTORY / f"{case['name']}.npz")
    args = []
    for argument in case["args"]:
        if "array" in argument:
            args.append(to_device(recorded[argument["array"]]))
        elif "bytes" in argument:
            args.append(bytes.fromhex(argument["bytes"]))
        else:
            args.append(np.dtype(argument["dtype"]).type(argument["scalar"]))
    module[case["entry"]].configure(case["grid"], case["block"], shared=case["shared"])(*args)
    for position, argument in enumerate(case["args"]):
        if "array" in argument:
            written = f"out{position}" in recorded
            got, want = to_host(args[position]), recorded[f"out{position}" if written else f"in{position}"]
            if written and case["tolerance"]:
                tolerance = case["tolerance"]
                np.testing.assert_allclose(got.astype("f8"), want.astype("f8"), rtol=tolerance, atol=tolerance)
            else:
                assert got.tobytes() == want.tobytes(), f"argument {position} differs"
