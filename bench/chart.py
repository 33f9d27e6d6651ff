"""Draws the README's chart: python bench/launch.py --json | python bench/chart.py docs/launch.svg"""

from __future__ import annotations

import json
import sys

import matplotlib
from matplotlib.figure import Figure

# The rest repeat one of these with other arguments, or are for bench/launch.py's own targets.
LEFT_OUT = ("cuGraphLaunch", "updating", "graph.launch", "never the same", "kernel[grid", "byref")


def is_shown(row: dict[str, str]) -> bool:
    if row["arguments"] != 4 or any(word in row["path"] for word in LEFT_OUT):
        return False
    return row["kind"] == "torch tensors" or not row["path"].startswith(("Ricci", "ctypes, packed per call"))


def main() -> None:
    report = json.load(sys.stdin)
    rows = sorted(filter(is_shown, report["rows"]), key=lambda row: -row["host_ns"])
    names, times = (
        [row["path"].removesuffix(" with addressof()") for row in rows],
        [row["host_ns"] / 1e3 for row in rows],
    )
    colours = [
        "#1a7f5a" if name.startswith("Ricci") else "#333333" if name == "C loop" else "#b0b4ba" for name in names
    ]
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ricci", "font.size": 10})
    figure = Figure(figsize=(8, 0.3 * len(rows) + 0.9), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(names, times, color=colours), fmt="%.2f", padding=3)
    axes.set_title(f"Host time of one launch with four arguments, in µs ({report['device']})", fontsize=10)
    axes.margins(x=0.08, y=0.01)
    axes.tick_params(length=0, labelbottom=False)
    axes.spines[:].set_visible(False)
    figure.savefig(sys.argv[1], metadata={"Date": None, "Creator": None} if sys.argv[1].endswith(".svg") else None)


if __name__ == "__main__":
    main()
