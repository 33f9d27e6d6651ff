"""Runs the recorded cases in tests/data/corpus."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np

import ricci

DIRECTORY = Path(__file__).parents[1] / "data/corpus"
CASES = {case["name"]: case for case in json.loads((DIRECTORY / "cases.json").read_text())}


def check(case, module, to_device=ricci.array, to_host=ricci.Array.numpy):
    with np.load(DIRECTORY / f"{case['name']}.npz") as recorded:
        compare(case, recorded, launch(case, recorded, module, to_device, to_host))


def launch(case, recorded, module, to_device=ricci.array, to_host=ricci.Array.numpy):
    """The array arguments after the launch, by position."""
    for name in case.get("symbols", ()):
        module.symbol(name, recorded[name].dtype).copy_from(recorded[name])
    args = []
    for argument in case["args"]:
        if "array" in argument:
            args.append(to_device(recorded[argument["array"]]))
        elif "bytes" in argument:
            args.append(bytes.fromhex(argument["bytes"]))
        else:
            args.append(np.dtype(argument["dtype"]).type(argument["scalar"]))
    options = {"shared": case["shared"], "cooperative": case.get("cooperative", False)}
    passed = [
        tensor_map(value, argument["map"]) if "map" in argument else value
        for value, argument in zip(args, case["args"], strict=True)
    ]
    module[case["entry"]].configure(case["grid"], case["block"], cluster=case.get("cluster"), **options)(*passed)
    return {position: to_host(args[position]) for position, each in enumerate(case["args"]) if "array" in each}


def tensor_map(array, options):
    return (ricci.TensorMap if "box" in options else ricci.TensorMap.im2col)(array, **options)


def compare(case, recorded, results):
    for position, got in results.items():
        argument = case["args"][position]
        if argument.get("unchecked"):
            continue
        written = f"out{position}" in recorded
        want = recorded[f"out{position}" if written else f"in{position}"]
        tolerance = argument.get("tolerance", case["tolerance"])
        if written and tolerance:
            got, want = values(argument, got).astype("f8"), values(argument, want).astype("f8")
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, err_msg=f"argument {position}")
        else:
            assert got.tobytes() == want.tobytes(), f"argument {position} differs"


def values(argument, array):
    """The numbers in an array that may be stored as raw bits."""
    return array.view(getattr(ml_dtypes, argument["element"])) if "element" in argument else array
