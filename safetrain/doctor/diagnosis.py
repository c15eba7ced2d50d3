"""The doctor's result, as attributes, as text for a terminal, and as HTML for a notebook."""

import dataclasses
import html
import re
import textwrap
from collections.abc import Sequence

from safetrain.leaks.sites import LineTracer, SourceLine
from safetrain.leaks.verdict import Verdict
from safetrain.memory.sizes import MIB


@dataclasses.dataclass(frozen=True)
class Finding:
    """One cause of growth."""

    cause: str
    mib_per_round: float
    where: str | None  # "file:line"
    code: str  # the text of that line
    subject: str | None  # the argument that makes a function retrace, or the list or attribute that holds objects
    evidence: str
    fix: str


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """The answer to whether something leaks, and why.

    `cause`, `where`, `subject` and `fix` are those of the largest finding.

    Attributes:
        leaking: True or False, or None when the evidence can't tell.
        mib_per_round: How fast memory grows.
        findings: Every cause, the largest first.
        note: Why there is no verdict, or what else there is to know.
        round: What a round is: a "call" of the function, or a "second" of a script.
    """

    leaking: bool | None
    mib_per_round: float = 0.0
    findings: tuple[Finding, ...] = ()
    note: str = ""
    round: str = "call"

    @property
    def cause(self) -> str | None:
        return self.findings[0].cause if self.findings else None

    @property
    def where(self) -> str | None:
        return self.findings[0].where if self.findings else None

    @property
    def subject(self) -> str | None:
        return self.findings[0].subject if self.findings else None

    @property
    def fix(self) -> str | None:
        return self.findings[0].fix if self.findings else None

    @property
    def headline(self) -> str:
        if self.leaking:
            return f"Leak: memory grows by {self._rate(self.mib_per_round)}."
        return "Can't tell." if self.leaking is None else "No leak."

    def __repr__(self) -> str:
        lines = [textwrap.fill(f"{self.headline} {self.note}", 100)]
        for finding in self.findings:
            lines += ["", f"{finding.cause} ({self._rate(finding.mib_per_round)})"]
            if finding.where:
                lines.append(f"  where  {finding.where}{_in_brackets(finding.subject)}")
                if finding.code:
                    lines.append(f"           {finding.code}")
            for label, text in (("why", finding.evidence), ("fix", finding.fix)):
                lines.append(_fill(f"  {label}    ", text))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = [f"<p><strong>{html.escape(self.headline)}</strong> {_markup(self.note)}</p>"]
        for finding in self.findings:
            where = (
                f"<code>{html.escape(finding.where or 'unknown')}</code>{html.escape(_in_brackets(finding.subject))}"
            )
            code = f"<pre>{html.escape(finding.code)}</pre>" if finding.code else ""
            parts.append(
                f"<h3>{html.escape(finding.cause)} <small>{self._rate(finding.mib_per_round)}</small></h3>"
                f"<dl><dt>Where</dt><dd>{where}{code}</dd><dt>Why</dt><dd>{_markup(finding.evidence)}</dd>"
                f"<dt>Fix</dt><dd>{_markup(finding.fix)}</dd></dl>"
            )
        return "".join(parts)

    def _rate(self, mib: float) -> str:
        return f"{mib:,.{0 if mib >= 100 else 1 if mib >= 1 else 2}f} MiB a {html.escape(self.round)}"


def locate(
    verdict: Verdict, tracer: LineTracer, files: Sequence[str], home: SourceLine | None, *, round: str
) -> Diagnosis:
    """Turn a verdict into a diagnosis, with a line for each cause. `home` is the line if none better is found."""
    findings = []
    near = tracer.top_allocator() or home
    for candidate, rate in verdict.causes:
        matches = (tracer.find(pattern, files, near) for pattern in candidate.patterns)
        line = candidate.line or next(filter(None, matches), near)
        where, code = (str(line), line.code) if line else (None, "")
        findings.append(
            Finding(
                candidate.cause,
                rate / MIB,
                where,
                code,
                candidate.subject,
                f"{candidate.evidence}.",
                f"{candidate.fix}.",
            )
        )
    return Diagnosis(verdict.leaking, verdict.rate / MIB, tuple(findings), verdict.note, round)


def _in_brackets(subject: str | None) -> str:
    return f" ({subject})" if subject else ""


def _fill(label: str, text: str) -> str:
    """Wrap a paragraph, but never inside `code`, which has to stay fit to paste."""
    glued = re.sub(r"`[^`]*`", lambda code: code[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(glued, 100 - len(label), break_long_words=False, break_on_hyphens=False)
    return label + f"\n{' ' * len(label)}".join(lines).replace("\0", " ")


def _markup(text: str) -> str:
    return re.sub(r"`([^`]*)`", r"<code>\1</code>", html.escape(text))
