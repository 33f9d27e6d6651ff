"""Records a GPU's answers to the cases in the files named *launches.py.

python tests/recorders/corpus/record.py OUTPUT_DIR [NAME ...]
"""

import faulthandler
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import hopper_launches  # noqa: F401
import launches  # noqa: F401
import numpy as np
import pipeline_launches  # noqa: F401
from describing import LAUNCHES, Argument, build

import ricci

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from support import corpus

SECONDS_FOR_A_CASE = 40
MARGIN = 256


def describe(name, launch):
    """The entry for cases.json, and the inputs for the .npz file."""
    args, recorded = [], dict(launch.symbols)
    for position, value in enumerate(launch.args):
        if isinstance(value, np.ndarray):
            value = Argument(value)
        if isinstance(value, Argument):
            array, argument = np.ascontiguousarray(value.array), {"array": f"in{position}", **value.options}
            if array.dtype.type.__module__ == "ml_dtypes":
                argument["element"], array = array.dtype.name, array.view(f"u{array.itemsize}")
            recorded[f"in{position}"] = array
            args.append(argument)
        elif isinstance(value, bytes):
            args.append({"bytes": value.hex()})
        else:
            args.append({"scalar": value.item(), "dtype": value.dtype.name})
    case = {"name": name, "ptx": launch.ptx, "entry": launch.entry or name}
    case |= {"grid": [*launch.grid, 1, 1][:3], "block": [*launch.block, 1, 1][:3], "shared": launch.shared}
    if launch.cooperative:
        case["cooperative"] = True
    if launch.cluster:
        case["cluster"] = launch.cluster
    if launch.symbols:
        case["symbols"] = list(launch.symbols)
    return case | {"tolerance": launch.tolerance, "args": args}, recorded


def replay(case, recorded, module, fill):
    """Launches again with margins around the arrays, to expose stray accesses and dependence on timing."""
    padded = []

    def to_device(array):
        margin = np.full(MARGIN * array.itemsize, fill, "u1").view(array.dtype)
        padded.append(ricci.array(np.concatenate([margin, array.ravel(), margin])))
        return padded[-1][MARGIN:-MARGIN].reshape(array.shape)

    corpus.compare(case, recorded, corpus.launch(case, recorded, module, to_device))
    for whole in map(ricci.Array.numpy, padded):
        assert set(whole[:MARGIN].tobytes() + whole[-MARGIN:].tobytes()) == {fill}, "wrote outside an array"


def doubts(launch, case, results):
    """Where the results are far from what the kernel is meant to compute."""
    for position, want in launch.meaning.items():
        argument = case["args"][position]
        got, want = corpus.values(argument, results[position]).ravel(), np.asarray(want).ravel()
        if got.dtype.kind in "iu":
            wrong = got != want.astype(got.dtype)
        else:
            slack = max(1e-4, launch.slack, 4 * argument.get("tolerance", case["tolerance"]))
            wrong = ~np.isclose(got.astype("f8"), want.astype("f8"), slack, slack, equal_nan=True)
        if wrong.any():
            at = wrong.argmax()
            yield f"argument {position}: {wrong.sum()} of {got.size} differ, first [{at}] = {got[at]}, not {want[at]}"


def record(name, output):
    launch = build(name)
    case, recorded = describe(name, launch)
    module = ricci.load(corpus.DIRECTORY / case["ptx"])
    results = corpus.launch(case, recorded, module)
    for position, got in results.items():
        if not case["args"][position].get("unchecked") and got.tobytes() != recorded[f"in{position}"].tobytes():
            recorded[f"out{position}"] = got
    np.savez_compressed(output / f"{name}.npz", **recorded)
    try:
        for fill in (0xFF, 0x55, 0x00):
            replay(case, recorded, module, fill)
    except AssertionError as error:
        return {"status": "UNSTABLE", "detail": str(error), "case": case}
    detail = "; ".join(doubts(launch, case, results))
    return {"status": "DOUBTFUL" if detail else "ok", "detail": detail, "case": case}


def work(output, names):
    """Appends a line to the report for each case. Stops at an error, since a fault ruins the CUDA context."""
    for name in names:
        faulthandler.dump_traceback_later(SECONDS_FOR_A_CASE, exit=True)
        try:
            outcome = record(name, output)
        except Exception:
            outcome = {"status": "FAILED", "detail": traceback.format_exc()}
        report(output, name, outcome)
        if outcome["status"] == "FAILED":
            break
    # Teardown could crash or hang after a fault, and the next case would get the blame.
    os._exit(0)


def report(output, name, outcome):
    with (output / "report.jsonl").open("a") as file:
        print(json.dumps({"name": name, **outcome}), file=file)
    print(f"{name}: {outcome['status']} {outcome['detail']}", flush=True)


def main(output, names):
    if unknown := set(names) - set(LAUNCHES):
        sys.exit(f"There is no case called {', '.join(sorted(unknown))}.")
    output.mkdir(parents=True, exist_ok=True)
    (output / "report.jsonl").write_text("")

    def outcomes():
        return [json.loads(line) for line in (output / "report.jsonl").read_text().splitlines()]

    # The answers must come from a GPU, never from the reference device.
    environment = {**os.environ, "RICCI_DEVICE": "cuda"}
    while left := names[len(outcomes()) :]:
        code = subprocess.run([sys.executable, __file__, "--worker", output, *left], env=environment).returncode
        if code and (left := names[len(outcomes()) :]):
            report(output, left[0], {"status": "FAILED", "detail": f"crashed or hung, with exit status {code}"})

    kept = {each["name"]: each["case"] for each in outcomes() if each["status"] in ("ok", "DOUBTFUL")}
    lines = ",\n".join(map(json.dumps, (corpus.CASES | kept).values()))
    (output / "cases.json").write_text(f"[\n{lines}\n]\n")
    troubled = [f"{each['name']} ({each['status']})" for each in outcomes() if each["status"] != "ok"]
    print(f"Recorded {len(kept)} of {len(names)} cases. To look into: {', '.join(troubled) or 'none'}.")
    return 1 if troubled else 0


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        sys.exit(__doc__)
    if sys.argv[1] == "--worker":
        work(Path(sys.argv[2]), sys.argv[3:])
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:] or list(LAUNCHES)))
