"""The page of `safetrain run --report`: how a whole script is doing, and where its time and memory went."""

import collections
import dataclasses
import signal
import time
from collections.abc import Sequence
from html import escape
from typing import Any

from safetrain import pages
from safetrain.costs import PARTS
from safetrain.memory import format_size
from safetrain.memory.growth import Growth
from safetrain.memory.sizes import MIB
from safetrain.report import Report
from safetrain.state.status import Status

SECONDS_BETWEEN_PAGES = 3
_MOST_CHARTS = 6


@dataclasses.dataclass(frozen=True)
class Job:
    """A script under the supervisor, at one moment."""

    script: str
    limit: int | None
    attempts: Sequence[Growth]
    endings: Sequence[str]
    """For each attempt that is over, why it ended early, or ""."""
    journals: Sequence[Any]
    """What each attempt's `Journal` last wrote."""
    code: int | None = None
    """The exit code, once there is one."""


def render(job: Job) -> str:
    """Return the page as HTML."""
    calls = [call for journal in job.journals for call in journal["calls"]]
    fits = {name: each for journal in job.journals for name, each in journal["fits"].items()}
    status = next(
        (Status(**each["status"]) for last in job.journals[-1:] for each in reversed(last["fits"].values())), None
    )
    readings = [reading for attempt in job.attempts for reading in attempt.readings]
    whole = Report(
        job.script,
        {part: sum(call["seconds"][part] for call in calls) for part in PARTS},
        max((attempt.peak for attempt in job.attempts), default=0),
        sum(call["steps"] for call in calls),
        next((call["watcher"] for call in calls if call["watcher"]), None),
    )
    going = status.facts("alive") if status and job.code is None and not status.ended else {}
    facts = {
        "Now at": going.get("at"),
        "Time left": going.get("time left"),
        "Time": readings and f"{readings[-1][0] - readings[0][0]:,.1f} s",
        "Peak memory": format_size(whole.peak_memory),
        "Limit": job.limit and format_size(job.limit),
        "Restarts": str(len(job.attempts) - 1),
    }
    story, lead = _story(job, status, whole.advice if calls else "")
    is_good = {0: "False", None: "True" if status and status.stall else "None"}.get(job.code, "True")
    return pages.page(
        f"safetrain run: {job.script}",
        story,
        f'<section class="verdict {is_good}"><p>{escape(lead)}</p></section>',
        pages.facts(facts),
        _losses(fits),
        f'<div class="charts"><section><h2>Memory</h2>{_memory(job.attempts)}</section>',
        f"<section>{f'<h2>Time in calls that have ended</h2>{whole.to_table()}' if calls else ''}</section></div>",
        _restarts(job),
        _cures(job.journals),
        _models(calls),
        _eager_calls(job.journals),
        _fallbacks(job.journals),
        refresh=SECONDS_BETWEEN_PAGES if job.code is None else None,
    )


def _story(job: Job, status: Status | None, advice: str) -> tuple[str, str]:
    """Return the line under the title, and what the page leads with."""
    if job.code is None:
        stall = status and status.stall and f"It seems to have stalled: {status.stall}"
        return f"As of {time.strftime('%Y-%m-%d %H:%M:%S')}.", stall or "The script is running."
    if job.code == 0:
        return "The script finished.", advice or "It made no call that safetrain's own loop served."
    place = f" It was at {status.place()}." if status and status.ended != "finished" else ""
    if job.endings[-1]:
        lead = f"It ended early: {job.endings[-1]}"
    elif name := next((each.name for each in signal.Signals if each == job.code - 128), None):
        lead = f"It was ended by {name}, which safetrain didn't send."
    else:
        lead = f"Its {status.series} {status.ended}." if status and place and status.ended else "Its output says why."
    stall = f" Before that, {status.stall}" if status and status.stall else ""
    return f"The script ended with exit code {job.code}.", f"{lead}{place}{stall}"


def _memory(attempts: Sequence[Growth]) -> str:
    readings = [reading for attempt in attempts for reading in attempt.readings]
    seconds = [at - readings[0][0] for at, _ in readings]
    if not (seconds and seconds[-1] > 0):
        return ""
    restarts = [attempt.readings[0][0] - readings[0][0] for attempt in attempts[1:] if attempt.readings]
    caption = "What the script and its children cost the machine." + " A red line is a restart." * bool(restarts)
    return pages.memory_chart(seconds, [[used / MIB for _, used in readings]], caption, restarts)


def _losses(fits: dict[str, Any]) -> str:
    charts = []
    for name, fit in list(fits.items())[-_MOST_CHARTS:]:
        curves = {key: fit["losses"][key] for key in ("loss", "val_loss") if fit["losses"].get(key)}
        if curves := curves or {key: each for key, each in list(fit["losses"].items())[:2] if each}:
            charts.append(f"<section><h2>Loss in {escape(name)}</h2>{pages.epoch_chart(curves)}</section>")
    return f'<div class="losses">{"".join(charts)}</div>'


def _restarts(job: Job) -> str:
    rows = [(str(number), why) for number, why in enumerate(job.endings[: len(job.attempts) - 1], 1)]
    return "<h3>Restarts</h3>" + pages.table(["restart", "why"], rows) if rows else ""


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
