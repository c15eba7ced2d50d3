"""The page of `safetrain run --report`: where a whole script's time and memory went, across its restarts."""

import collections
from collections.abc import Sequence
from html import escape
from typing import Any

from safetrain import pages
from safetrain.costs import PARTS
from safetrain.memory import format_size
from safetrain.memory.growth import Growth
from safetrain.memory.sizes import MIB
from safetrain.report import Report


def render(script: str, code: int, limit: int | None, attempts: Sequence[Growth], journals: Sequence[Any]) -> str:
    """Return the page as HTML. `journals` are what each attempt's `Journal` last wrote."""
    calls = [call for journal in journals for call in journal["calls"]]
    readings = [reading for attempt in attempts for reading in attempt.readings]
    seconds = [at - readings[0][0] for at, _ in readings]
    peak = max(attempt.peak for attempt in attempts)
    whole = Report(
        script,
        {part: sum(call["seconds"][part] for call in calls) for part in PARTS},
        peak,
        sum(call["steps"] for call in calls),
        next((call["watcher"] for call in calls if call["watcher"]), None),
    )
    facts = {
        "Time": seconds and f"{seconds[-1]:,.1f} s",
        "In Keras's methods": f"{sum(whole.seconds.values()):,.1f} s",
        "Peak memory": format_size(peak),
        "Limit": limit and format_size(limit),
        "Restarts": str(len(attempts) - 1),
    }
    chart = ""
    if seconds and seconds[-1] > 0:
        restarts = [attempt.readings[0][0] - readings[0][0] for attempt in attempts[1:] if attempt.readings]
        caption = "What the script and its children cost the machine." + " A red line is a restart." * bool(restarts)
        chart = pages.memory_chart(seconds, [[used / MIB for _, used in readings]], caption, restarts)
    advice = whole.advice if calls else "safetrain served no call of `fit`, `evaluate` or `predict`."
    return pages.page(
        f"safetrain run: {script}",
        "The script finished." if code == 0 else f"The script ended with exit code {code}.",
        f'<section class="verdict {code != 0}"><p>{escape(advice)}</p></section>',
        pages.facts(facts),
        f'<div class="charts"><section><h2>Memory</h2>{chart}</section>',
        f"<section><h2>Time</h2>{whole.to_table()}</section></div>",
        _cures(journals),
        _models(calls),
        _eager_calls(journals),
        _fallbacks(journals),
    )


def _cures(journals: Sequence[Any]) -> str:
    rows = [(sentence, line) for journal in journals[-1:] for sentence, line in journal["cures"]]
    return "<h3>Leaks that were cured</h3>" + pages.table(["what was done", "where"], rows) if rows else ""


def _eager_calls(journals: Sequence[Any]) -> str:
    rows = [
        (name, f"{calls:,}", f"{traced:,}", f"It {reason}." if traced < 0.8 * calls else "")
        for journal in journals[-1:]
        for name, calls, traced, reason in journal["eager"]
    ]
    columns = ["model or optimizer", "calls", "as a trace", "why not more"]
    return "<h3>Eager calls</h3>" + pages.table(columns, rows) if rows else ""


def _models(calls: Sequence[Any]) -> str:
    grouped = collections.defaultdict(list)
    for call in calls:
        grouped[call["model"], call["call"]].append(call)
    rows = [
        (
            *key,
            *(f"{sum(call[count] for call in group):,}" for count in ("calls", "steps")),
            f"{sum(sum(call['seconds'].values()) for call in group):,.1f}\N{NO-BREAK SPACE}s",
            group[-1]["plan"],
        )
        for key, group in grouped.items()
    ]
    return "<h3>Models</h3>" + pages.table(["model", "method", "calls", "steps", "time", "plan"], rows) if rows else ""


def _fallbacks(journals: Sequence[Any]) -> str:
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for call, reason, count in (each for journal in journals for each in journal["fallbacks"]):
        counts[call, reason] += count
    rows = [(call, f"{count:,}", reason) for (call, reason), count in counts.items()]
    return "<h3>Calls that ran in Keras's own loop</h3>" + pages.table(["call", "times", "why"], rows) if rows else ""
