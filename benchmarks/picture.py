"""Draws the README's picture: memory, which it measures, and speed, from the tables in docs/benchmarks.md."""

import itertools
import re

import matplotlib.pyplot as plt
import memory
import numpy as np
from harness import ROOT, fresh

OURS, DEFAULT, TUNED = "#1f6fd0", "#b9bfc9", "#6b7280"


def draw_memory(axes):
    for owner, color in {"`model.fit`": TUNED, "SafeTrainer": OURS}.items():
        seconds, mib = zip(*fresh(memory.mib_over_time, owner, memory.ROWS))
        share = 100 * np.array(seconds) / seconds[-1]
        axes.plot(share, mib, color=color, linewidth=2)
        label = f"{owner.strip('`')}: {max(mib):,.0f} MiB"
        axes.annotate(
            label, (50, max(mib)), (0, 6), textcoords="offset points", color=color, weight="bold", ha="center"
        )
    axes.set(xlabel="% of the run", ylabel="MiB above the data", xlim=(0, 100), ylim=(0, axes.get_ylim()[1] * 1.08))
    axes.set_title(f"Memory, in 3 epochs on a {memory.DATA_MIB:,} MiB array", loc="left", weight="bold")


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
    figure, (left, small, large) = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")
    draw_speed(small, ratios("against default", 2), "Small models: a whole run", "times the speed of model.fit")
    draw_speed(large, ratios("against default `fit`", 1), "Real size: a steady step", "times the speed of model.fit")
    small.legend(loc="center right", frameon=False)
    draw_memory(left)
    figure.savefig(ROOT / "docs/beside-fit.png", dpi=120)
