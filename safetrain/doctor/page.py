"""A report as one HTML page, with no script and nothing to fetch."""

import math
from collections.abc import Sequence
from html import escape

from safetrain.doctor.report import Report, format_duration, format_mib

_STYLE = """
:root { color-scheme: light dark; --ink: light-dark(#1c2330, #e4e8ef); --faint: light-dark(#5d6675, #9aa4b4);
  --rule: light-dark(#dfe3ea, #333b49); --panel: light-dark(#f4f6f9, #1d232d); --line: light-dark(#2563c9, #6ea2f7) }
body { font: 16px/1.5 system-ui, sans-serif; color: var(--ink); max-width: 66rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; margin: 0; overflow-wrap: anywhere } h2 { font-size: 1rem; margin: 0 0 .3rem }
h3 { margin: 1rem 0 .3rem } small, dt, figcaption, header p { color: var(--faint); font-weight: normal }
code, pre { font: .88em ui-monospace, monospace; overflow-wrap: anywhere; white-space: pre-wrap }
code { background: var(--rule); border-radius: 3px; padding: .05em .3em } pre { margin: .4rem 0 }
.verdict { background: var(--panel); border-left: 5px solid #c98a10; padding: .2rem 1.2rem; margin: 1.2rem 0 }
.verdict.True { border-color: #d23c3c } .verdict.False { border-color: #2a9457 } strong { font-size: 1.25rem }
.verdict dl { display: grid; grid-template-columns: 3.5rem minmax(0, 1fr); gap: .4rem; margin-top: 0 } dd { margin: 0 }
.facts { display: flex; flex-wrap: wrap; gap: .5rem 3rem; margin: 1.2rem 0 } .facts dd { font-size: 1.25rem }
.charts { display: flex; flex-wrap: wrap; gap: 2rem } .charts section { flex: 2 1 19rem }
.charts section:first-child { flex: 3 1 28rem }
.counters { display: grid; grid-template-columns: 1fr 1fr; gap: .8rem 1.2rem }
figure { margin: 0 } figcaption { font-size: .85rem } svg { width: 100%; overflow: visible }
polyline { fill: none; stroke: var(--line); stroke-width: 2; stroke-linejoin: round }
polyline + polyline { stroke: var(--faint); stroke-width: 1.5; stroke-dasharray: 4 3 }
line { stroke: var(--rule) } text { fill: var(--faint); font-size: 13px }
"""


def render(report: Report) -> str:
    title = escape(f"safetrain doctor: {report.script}")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title><style>{_STYLE}</style></head><body>
<header><h1>{title}</h1><p>{escape(report.story)}</p></header>
<section class="verdict {report.diagnosis.leaking}">{report.diagnosis._repr_html_()}</section>
{_facts(report)}
{_charts(report) if len(report.seconds) > 1 and report.seconds[-1] > 0 else ""}
</body></html>
"""


def _facts(report: Report) -> str:
    facts = {
        "Memory at the end": report.memory_mib and format_mib(report.memory_mib[-1]),
        "Limit": report.limit_mib and format_mib(report.limit_mib),
        "Time left until the limit": report.seconds_left is not None and format_duration(report.seconds_left),
        "TensorFlow": report.tensorflow,
    }
    items = (f"<div><dt>{name}</dt><dd>{escape(str(value))}</dd></div>" for name, value in facts.items() if value)
    return f'<dl class="facts">{"".join(items)}</dl>'


def _charts(report: Report) -> str:
    moved = {name: values for name, values in report.counters.items() if min(values) != max(values)}
    still = ", ".join(name for name in report.counters if name not in moved)
    return (
        f'<div class="charts"><section><h2>Memory</h2>{_memory_chart(report)}</section>'
        f'<section><h2>Counters</h2><div class="counters">'
        f"{''.join(_sparkline(name, report.seconds, values) for name, values in moved.items())}</div>"
        f"{f'<p><small>Unchanged: {escape(still)}.</small></p>' if still else ''}</section></div>"
    )


def _memory_chart(report: Report) -> str:
    width, height = 520, 280
    rows = _ticks(max(*report.memory_mib, *report.heap_mib, 1))
    top, end = rows[-1], report.seconds[-1]
    parts = []
    for mib in rows:
        y = height * (1 - mib / top)
        parts.append(f'<line x2="{width}" y1="{y:.1f}" y2="{y:.1f}"/>')
        parts.append(f'<text x="-8" y="{y + 4:.1f}" text-anchor="end">{mib:,g} MiB</text>')
    for second in (tick for tick in _ticks(end) if tick <= end):
        parts.append(f'<text x="{width * second / end:.1f}" y="{height + 20}" text-anchor="middle">{second:g} s</text>')
    parts += [_line(report.seconds, values, top, width, height) for values in (report.memory_mib, report.heap_mib)]
    return (
        f'<figure><svg viewBox="-80 -12 {width + 95} {height + 40}" role="img" aria-label="Memory over time">'
        f"{''.join(parts)}</svg><figcaption>Solid: what the process costs the machine. Dashed: its live heap. "
        "The import of TensorFlow takes no time on this axis.</figcaption></figure>"
    )


def _sparkline(name: str, seconds: Sequence[float], values: Sequence[int]) -> str:
    return (
        f"<figure><figcaption>{escape(name)}: <b>{values[-1]:,}</b></figcaption>"
        f'<svg viewBox="0 -2 180 44" role="img" aria-label="{escape(name)} over time"><line x2="180" y1="40" y2="40"/>'
        f"{_line(seconds, values, max(values), 180, 40)}</svg></figure>"
    )


def _line(xs: Sequence[float], ys: Sequence[float], top: float, width: int, height: int) -> str:
    points = (f"{width * x / xs[-1]:.1f},{height * (1 - y / top):.1f}" for x, y in zip(xs, ys, strict=True))
    return f'<polyline points="{" ".join(points)}"/>'


def _ticks(largest: float) -> list[float]:
    """Return a few round numbers from 0 to `largest` or just past it."""
    power = 10 ** math.floor(math.log10(largest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= largest / 5)
    return [step * index for index in range(math.ceil(largest / step) + 1)]
