"""Scores `ricci.sanitize`, and on a GPU also compute-sanitizer, on the pairs of kernels in tests/data/hazards.

compute-sanitizer gets a hazard if any of its four tools reports any error or warning for it. It needs a Hopper GPU.
"""

from __future__ import annotations

import argparse
import collections
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ricci

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import hazards

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
VARIANTS = ("bug", "cure")
STARTED = "=== started"
SECONDS_FOR_A_PROCESS = 60
Case = tuple[str, str]  # a pair's name, and a variant


def ricci_reports(case: Case) -> bool:
    try:
        with ricci.sanitize():
            hazards.launch(hazards.PAIRS[case[0]], case[1])
    except ricci.HazardError:
        return True
    return False


def run_cases(words: list[str]) -> None:
    """In the sanitizer's process. A fault spoils the context, so it ends the process."""
    for word in words:
        name, variant = word.split(":")
        print(STARTED, word, flush=True)
        hazards.launch(hazards.PAIRS[name], variant)


def tool_reports(tool: str, cases: list[Case]) -> dict[Case, bool]:
    """Whether the tool names each case's kernel. After one that ends the process, a new one takes the rest."""
    found: dict[Case, bool] = {}
    while left := [case for case in cases if case not in found]:
        command = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", "--show-backtrace", "device"]
        command += ["--print-limit", "0", sys.executable, __file__, "--run", *map(":".join, left)]
        try:
            output = subprocess.run(command, capture_output=True, timeout=SECONDS_FOR_A_PROCESS).stdout
        except subprocess.TimeoutExpired as expired:
            output = expired.stdout or b""
        text = output.decode(errors="replace")
        started = re.findall(rf"{STARTED} (\w+):(\w+)", text)
        if not started:
            raise SystemExit(f"{tool} ran nothing:\n{text}")
        for name, variant in started:
            # The tool's output may lag behind ours, so go by what it names: the kernel, or the template inlined in it.
            names = rf"{name}(_{variant}\b|<(\(bool\))?{'(1|true)' if variant == 'bug' else '(0|false)'}>)"
            found[name, variant] = re.search(rf"^=========.*\b{names}", text, re.MULTILINE) is not None
    return found


def sanitizer_reports(cases: list[Case]) -> dict[Case, bool]:
    # A kernel that never ends tells a user nothing, and would hold the GPU.
    runnable = [case for case in cases if case[1] == "cure" or hazards.PAIRS[case[0]].option != "hangs"]
    for file in {pair.file for pair in hazards.PAIRS.values()}:
        hazards.module(file)  # fills the cache
    jobs = [(tool, runnable[part::4]) for tool in TOOLS for part in range(4)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda job: tool_reports(*job), jobs))
    return {case: any(each.get(case) for each in results) for case in cases}


def show(who: str, reports: dict[Case, bool]) -> None:
    totals = collections.Counter(pair.kind for pair in hazards.PAIRS.values())
    named = collections.Counter(pair.kind for pair in hazards.PAIRS.values() if reports[pair.name, "bug"])
    alarms = [name for name in hazards.PAIRS if reports[name, "cure"]]
    by_kind = ", ".join(f"{kind} {named[kind]} of {total}" for kind, total in totals.items())
    print(f"{who} names {named.total()} of {totals.total()} hazards ({by_kind}), and {len(alarms)} cures {alarms}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", nargs="+", help=argparse.SUPPRESS)
    if words := parser.parse_args().run:
        run_cases(words)
        return
    cases = [(name, variant) for name in hazards.PAIRS for variant in VARIANTS]
    show("ricci.sanitize", {case: ricci_reports(case) for case in cases})
    if not ricci.devices() or ricci.device(0).compute_capability != (9, 0) or not shutil.which("compute-sanitizer"):
        print("compute-sanitizer was not scored: it needs a Hopper GPU, and must be on PATH.")
        return
    hazards.module.cache_clear()
    show("compute-sanitizer", sanitizer_reports(cases))


if __name__ == "__main__":
    main()
