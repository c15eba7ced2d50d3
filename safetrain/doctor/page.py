"""The doctor's report as one HTML page."""

from collections.abc import Sequence
from html import escape

from safetrain import pages
from safetrain.doctor.report import DoctorReport, format_duration, format_mib

_CAPTION = (
    "Solid: what the process costs the machine. Dashed: its live heap. "
    "The import of TensorFlow takes no time on this axis."
)


def render(report: DoctorReport) -> str:
    facts = {
        "Memory at the end": report.memory_mib and format_mib(report.memory_mib[-1]),
        "Limit": report.limit_mib and format_mib(report.limit_mib),
        "Time left until the limit": report.seconds_left is not None and format_duration(report.seconds_left),
        "TensorFlow": report.tensorflow,
    }
    return pages.page(
        f"safetrain doctor: {report.script}",
        report.summary,
        f'<section class="verdict {report.diagnosis.leaking}">{report.diagnosis._repr_html_()}</section>',
        pages.facts(facts),
        _charts(report) if len(report.seconds) > 1 and report.seconds[-1] > 0 else "",
    )


def _charts(report: DoctorReport) -> str:
    moved = {name: values for name, values in report.counters.items() if min(values) != max(values)}
    still = ", ".join(name for name in report.counters if name not in moved)
    memory = pages.memory_chart(report.seconds, [report.memory_mib, report.heap_mib], _CAPTION)
    return (
        f'<div class="charts"><section><h2>Memory</h2>{memory}</section>'
        f'<section><h2>Counters</h2><div class="counters">'
        f"{''.join(_sparkline(name, report.seconds, values) for name, values in moved.items())}</div>"
        f"{f'<p><small>Unchanged: {escape(still)}.</small></p>' if still else ''}</section></div>"
    )


def _sparkline(name: str, seconds: Sequence[float], values: Sequence[int]) -> str:
    return (
        f"<figure><figcaption>{escape(name)}: <b>{values[-1]:,}</b></figcaption>"
        f'<svg viewBox="0 -2 180 44" role="img" aria-label="{escape(name)} over time"><line x2="180" y1="40" y2="40"/>'
        f"{pages.line(seconds, values, max(values), 180, 40)}</svg></figure>"
    )
