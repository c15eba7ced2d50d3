"""The parts of our HTML pages, which have no script and nothing to fetch. All text that is passed in is escaped."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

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
.losses { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); gap: 2rem }
.losses section { margin-bottom: 1.5rem; overflow-wrap: anywhere } circle { fill: var(--line) }
.counters { display: grid; grid-template-columns: 1fr 1fr; gap: .8rem 1.2rem }
figure { margin: 0 } figcaption { font-size: .85rem } svg { width: 100%; overflow: visible }
polyline { fill: none; stroke: var(--line); stroke-width: 2; stroke-linejoin: round }
polyline + polyline { stroke: var(--faint); stroke-width: 1.5; stroke-dasharray: 4 3 }
table { border-collapse: collapse; width: 100%; margin: .3rem 0 1.6rem } th { color: var(--faint); font-weight: normal }
th, td { text-align: left; vertical-align: top; padding: .3rem 1rem .3rem 0; border-bottom: 1px solid var(--rule) }
td { overflow-wrap: break-word } meter { width: 100%; min-width: 4rem } .wide { overflow-x: auto }
line.marker { stroke: #d23c3c; stroke-dasharray: 3 3 }
line { stroke: var(--rule) } text { fill: var(--faint); font-size: 13px }
"""


def page(title: str, story: str, *html: str, refresh: int | None = None) -> str:
    """Return a whole page. With `refresh`, a browser loads it again after so many seconds."""
    reloading = f'<meta http-equiv="refresh" content="{refresh}">' if refresh else ""
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
{reloading}<title>{escape(title)}</title><style>{_STYLE}</style></head><body>
<header><h1>{escape(title)}</h1><p>{escape(story)}</p></header>
{"".join(html)}
</body></html>
"""


def facts(named: Mapping[str, Any]) -> str:
    """Return a row of headline figures, without those that are missing."""
    items = (
        f"<div><dt>{escape(name)}</dt><dd>{escape(str(value))}</dd></div>" for name, value in named.items() if value
    )
    return f'<dl class="facts">{"".join(items)}</dl>'


def table(columns: Sequence[str], rows: Iterable[Sequence[str | float]]) -> str:
    """Return a table. A cell is text, or a share from 0 to 1, which is drawn as a bar."""

    def cell(value: str | float) -> str:
        return (
            f"<td>{escape(value)}</td>" if isinstance(value, str) else f'<td><meter value="{value:.3f}"></meter></td>'
        )

    head = "".join(f"<th>{escape(column)}</th>" for column in columns)
    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    return f'<div class="wide"><table><tr>{head}</tr>{body}</table></div>'


def memory_chart(
    seconds: Sequence[float], curves: Sequence[Sequence[float]], caption: str, markers: Sequence[float] = ()
) -> str:
    """Draw MiB over time. The first curve is solid, and each marker is a vertical line at that second."""
    width, height = 520, 280
    rows = _ticks(max(1, *map(max, curves)))
    top, end = rows[-1], seconds[-1]
    parts = []
    for mib in rows:
        y = height * (1 - mib / top)
        parts.append(f'<line x2="{width}" y1="{y:.1f}" y2="{y:.1f}"/>')
        parts.append(f'<text x="-8" y="{y + 4:.1f}" text-anchor="end">{mib:,g} MiB</text>')
    for second in (tick for tick in _ticks(end) if tick <= end):
        parts.append(f'<text x="{width * second / end:.1f}" y="{height + 20}" text-anchor="middle">{second:g} s</text>')
    for x in (width * second / end for second in markers):
        parts.append(f'<line class="marker" x1="{x:.1f}" x2="{x:.1f}" y2="{height}"/>')
    parts += [line(seconds, values, top, width, height) for values in curves]
    return (
        f'<figure><svg viewBox="-80 -12 {width + 95} {height + 40}" role="img" aria-label="Memory over time">'
        f"{''.join(parts)}</svg><figcaption>{escape(caption)}</figcaption></figure>"
    )


def epoch_chart(curves: Mapping[str, Sequence[Sequence[float]]]) -> str:
    """Draw one or two logs, each given as pairs of an epoch and a value. The first is solid."""
    width, height = 520, 220
    epochs, values = zip(*(point for curve in curves.values() for point in curve), strict=True)
    step = _ticks((max(values) - min(values)) or abs(values[0]) or 1)[1]
    low, high = math.floor(min(values) / step), math.floor(max(values) / step) + 1

    def place(epoch: float, value: float) -> tuple[float, float]:
        return width * epoch / max(epochs), height * (high - value / step) / (high - low)

    parts = []
    for value in (step * number for number in range(low, high + 1)):
        y = place(0, value)[1]
        parts.append(f'<line x2="{width}" y1="{y:.1f}" y2="{y:.1f}"/>')
        parts.append(f'<text x="-8" y="{y + 4:.1f}" text-anchor="end">{value:.6g}</text>')
    for epoch in (tick for tick in _ticks(max(epochs)) if 0 < tick <= max(epochs) and tick == int(tick)):
        parts.append(f'<text x="{place(epoch, 0)[0]:.1f}" y="{height + 20}" text-anchor="middle">{epoch:g}</text>')
    placed = [[place(*point) for point in curve] for curve in curves.values()]
    for points in placed:
        listed = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        parts.append(f'<polyline points="{listed}"/>')
    parts.append(f'<circle cx="{placed[0][-1][0]:.1f}" cy="{placed[0][-1][1]:.1f}" r="3"/>')
    styles = zip(curves.items(), ("solid", "dashed"), strict=False)
    caption = "; ".join(f"{name} ({style}) is now {curve[-1][1]:.4g}" for (name, curve), style in styles)
    return (
        f'<figure><svg viewBox="-80 -12 {width + 95} {height + 40}" role="img" aria-label="Loss by epoch">'
        f"{''.join(parts)}</svg><figcaption>By epoch: {escape(caption)}.</figcaption></figure>"
    )


def line(xs: Sequence[float], ys: Sequence[float], top: float, width: int, height: int) -> str:
    points = (f"{width * x / xs[-1]:.1f},{height * (1 - y / top):.1f}" for x, y in zip(xs, ys, strict=True))
    return f'<polyline points="{" ".join(points)}"/>'


def _ticks(largest: float) -> list[float]:
    """Return a few round numbers from 0 to `largest` or just past it."""
    power = 10 ** math.floor(math.log10(largest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= largest / 5)
    return [step * index for index in range(math.ceil(largest / step) + 1)]
