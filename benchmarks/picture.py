"""Draws the README's picture: a leak and its cure, which it measures, and speed, from docs/benchmarks.md."""

import itertools
import re
import subprocess
import time

import cures
import matplotlib.pyplot as plt
import numpy as np
from harness import MIB, ROOT

from safetrain.memory.tree import ProcessTree

OURS, DEFAULT, TUNED = "#1f6fd0", "#b9bfc9", "#6b7280"


def mib_over_time(command):
    """Yield the seconds, and the memory of all a command's processes, until it ends."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        started, tree = time.monotonic(), ProcessTree(process.pid)
        while process.poll() is None:
            yield time.monotonic() - started, tree.usage(exact=True) / MIB
            time.sleep(0.25)


def draw_memory(axes):
    for label, patched, color in (("python", False, TUNED), ("safetrain run --patch", True, OURS)):
        seconds, mib = zip(*mib_over_time(cures.command("thirty_trials_under_xla", patched)))
        end = max(at for at, each in enumerate(mib) if each > 0.95 * np.median(mib[len(mib) // 2 :]))  # before it exits
        axes.plot(seconds[: end + 1], mib[: end + 1], color=color, linewidth=2)
        place = {"xytext": (-30, -16), "ha": "left"} if patched else {"xytext": (-6, 4), "ha": "right"}
        axes.annotate(label, (seconds[end], mib[end]), textcoords="offset points", color=color, weight="bold", **place)
    axes.set(xlabel="seconds", ylabel="MiB", xlim=0, ylim=(0, axes.get_ylim()[1] * 1.08))
    axes.set_title("An unedited sweep: 30 trials under XLA", loc="left", weight="bold")


def ratios(column, count):
    """Return each workload's first ratios, against default and then tuned `fit`, from the table with this column."""
    lines = (ROOT / "docs/benchmarks.md").read_text().splitlines()
    start = next(number for number, line in enumerate(lines) if f"| {column} |" in line)
    rows = itertools.takewhile(bool, lines[start + 2 :])
    return {row.split()[1]: [float(each) for each in re.findall(r"\*\*([\d.]+)×", row)[:count]] for row in rows}


def draw_speed(axes, table, title, label):
    ours, *over_tuned = np.transpose(list(table.values()))
    bars = {
        "SafeTrainer": (OURS, ours),
        **({"model.fit, hand-tuned": (TUNED, ours / over_tuned[0])} if over_tuned else {}),
        "model.fit": (DEFAULT, np.ones(len(table))),
    }
    for place, (name, (color, speeds)) in enumerate(bars.items()):
        drawn = axes.barh(
            np.arange(len(table)) + 0.28 * (place - (len(bars) - 1) / 2), speeds, 0.26, color=color, label=name
        )
        if color == OURS:
            axes.bar_label(drawn, fmt="%.1f×", padding=3, color=OURS, weight="bold")
    axes.set_yticks(range(len(table)), table)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set(xlabel=label)
    axes.set_title(title, loc="left", weight="bold")


if __name__ == "__main__":
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    figure, (left, small, large) = plt.subplots(1, 3, figsize=(14, 4.4), layout="constrained")
    draw_speed(small, ratios("against default", 2), "Small models: a whole run", "times the speed of model.fit")
    draw_speed(large, ratios("against default `fit`", 1), "Real size: a steady step", "times the speed of model.fit")
    small.legend(loc="center right", frameon=False)
    draw_memory(left)
    figure.savefig(ROOT / "docs/beside-fit.png", dpi=120)
