"""Draws the charts of bench/launch.py and bench/train.py.

python bench/launch.py --json | python bench/chart.py docs/launch.svg
"""

from __future__ import annotations

import json
import sys
from typing import Any

import matplotlib
from matplotlib.figure import Figure

# The rest repeat one of these with other arguments, or are for bench/launch.py's own targets.
LEFT_OUT = ("cuGraphLaunch", "updating", "graph.launch", "never the same", "kernel[grid", "byref")


def is_shown(row: dict[str, str]) -> bool:
    if row["arguments"] != 4 or any(word in row["path"] for word in LEFT_OUT):
        return False
    return row["kind"] == "torch tensors" or not row["path"].startswith(("Ricci", "ctypes, packed per call"))


def draw_bars(axes: Any, title: str, times: dict[str, float], form: str) -> None:
    names = sorted(times, key=times.__getitem__, reverse=True)
    colours = [
        "#1a7f5a" if name.startswith("Ricci") else "#333333" if name == "C loop" else "#b0b4ba" for name in names
    ]
    axes.bar_label(axes.barh(names, [times[name] for name in names], color=colours), fmt=form, padding=3)
    axes.set_title(title, fontsize=10)
    axes.margins(x=0.08, y=0.01)
    axes.tick_params(length=0, labelbottom=False)
    axes.spines[:].set_visible(False)


def launches(report: dict[str, Any]) -> Figure:
    times = {
        row["path"].removesuffix(" with addressof()"): row["host_ns"] / 1e3 for row in filter(is_shown, report["rows"])
    }
    figure = Figure(figsize=(8, 0.3 * len(times) + 0.9), layout="constrained")
    draw_bars(
        figure.subplots(), f"Host time of one launch with four arguments, in µs ({report['device']})", times, "%.2f"
    )
    return figure


def training_steps(report: dict[str, Any]) -> Figure:
    """Variants are left out, and so is eager PyTorch, beside which the others could not be told apart."""
    cases: dict[str, dict[str, float]] = {}
    for row in report["steps"]:
        if not any(word in row["contender"] for word in ("eager", "donate", "written out")):
            cases.setdefault(f"{row['model'].upper()}, batch {row['batch']:,}", {})[row["contender"]] = row["step_us"]
    figure = Figure(figsize=(8, 0.8 * len(cases) + 0.5), layout="constrained")
    figure.suptitle(f"One Adam step, in µs ({report['device']})", fontsize=10)
    for axes, (title, times) in zip(figure.subplots(len(cases) // 2, 2).flat, cases.items(), strict=True):
        draw_bars(axes, title, times, "{:,.0f}")
        axes.margins(x=0.25)
    return figure


def main() -> None:
    report = json.load(sys.stdin)
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ricci", "font.size": 10})
    figure = training_steps(report) if "steps" in report else launches(report)
    figure.savefig(sys.argv[1], metadata={"Date": None, "Creator": None} if sys.argv[1].endswith(".svg") else None)


if __name__ == "__main__":
    main()
