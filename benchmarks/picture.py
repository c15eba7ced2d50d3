"""Draws the README's picture: memory, which it measures, and speed, from what speed.py has saved.

python benchmarks/speed.py --save speed.json
python benchmarks/picture.py speed.json
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import memory
import numpy as np
import speed
from harness import ROOT, fresh, ratio
from timing import Timing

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


def draw_speed(axes, results):
    seconds = [{way: [Timing(*run).whole for run in runs] for way, runs in ways.items()} for ways in results.values()]
    bars = {
        "SafeTrainer": (OURS, [each[speed.OURS] for each in seconds]),
        "model.fit, hand-tuned": (TUNED, [speed.best(each, speed.TUNED) for each in seconds]),
        "model.fit": (DEFAULT, [each[speed.DEFAULT] for each in seconds]),
    }
    for place, (label, (color, samples)) in enumerate(bars.items()):
        speeds = [ratio(each[speed.DEFAULT], own) for each, own in zip(seconds, samples)]
        drawn = axes.barh(np.arange(len(results)) + 0.28 * (place - 1), speeds, 0.26, color=color, label=label)
        if color == OURS:
            axes.bar_label(drawn, fmt="%.1f×", padding=3, color=OURS, weight="bold")
    axes.set_yticks(range(len(results)), results)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.legend(loc="lower right", frameon=False)
    axes.set(xlabel="times the speed of model.fit, with tracing and compiling counted")
    axes.set_title("Speed of a whole run", loc="left", weight="bold")


if __name__ == "__main__":
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), width_ratios=(4, 5), layout="constrained")
    draw_speed(right, json.loads(Path(sys.argv[1]).read_text()))
    draw_memory(left)
    figure.savefig(ROOT / "docs/beside-fit.png", dpi=140)
