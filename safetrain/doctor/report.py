"""The report of `safetrain doctor` on a script: as text, as JSON, and as an exit code."""

import dataclasses
import json
from typing import Any

from safetrain.doctor.diagnosis import Diagnosis, Finding
from safetrain.memory import format_size
from safetrain.memory.sizes import MIB

VERSION = 1

NO_LEAK, LEAK, FAILURE, CANT_TELL = range(4)

_ENDINGS = {
    "finished": "it ran to its end",
    "time": "the doctor stopped it",
    "interrupted": "it was interrupted",
    "memory": "it was stopped for lack of memory",
    "failed": "it failed",
}


@dataclasses.dataclass(frozen=True)
class DoctorReport:
    """The diagnosis of one script, with how it ended and its memory over time."""

    script: str
    diagnosis: Diagnosis
    ending: str = "running"  # or a key of _ENDINGS
    error: str = ""
    tensorflow: str | None = None  # its version, if the script imported it
    limit_mib: float | None = None
    seconds: list[float] = dataclasses.field(default_factory=list)
    memory_mib: list[float] = dataclasses.field(default_factory=list)
    heap_mib: list[float] = dataclasses.field(default_factory=list)
    counters: dict[str, list[int]] = dataclasses.field(default_factory=dict)

    @property
    def seconds_left(self) -> float | None:
        """The time from the last sample to the limit, if the leak goes on as it has."""
        if not self.diagnosis.leaking or self.limit_mib is None or self.diagnosis.mib_per_round <= 0:
            return None
        return max(0.0, self.limit_mib - self.memory_mib[-1]) / self.diagnosis.mib_per_round

    @property
    def exit_code(self) -> int:
        if self.diagnosis.leaking:
            return LEAK
        if self.ending in ("failed", "memory"):
            return FAILURE
        return CANT_TELL if self.diagnosis.leaking is None else NO_LEAK

    @property
    def summary(self) -> str:
        """One paragraph on how the run went."""
        seconds = self.seconds[-1] if self.seconds else 0
        text = f"Watched {self.script} for {format_duration(seconds)}, and {_ENDINGS.get(self.ending, 'it runs')}"
        text += f": {self.error.rstrip('.')}." if self.error else "."
        return text if self.tensorflow else f"{text} It had not imported TensorFlow."

    def to_text(self) -> str:
        lines = [self.summary]
        if self.memory_mib:
            lines.append(f"It held {format_mib(self.memory_mib[-1])} at the end.")
        if self.seconds_left is not None and self.limit_mib is not None:
            lines[-1] += f" It would reach {format_mib(self.limit_mib)} in {format_duration(self.seconds_left)}."
        return "\n".join([*lines, "", str(self.diagnosis)])

    def to_json(self) -> str:
        fields = dataclasses.asdict(self)
        largest = {name: getattr(self.diagnosis, name) for name in ("cause", "where", "subject", "fix")}
        head = {"version": VERSION, **largest, **fields.pop("diagnosis"), "seconds_left": self.seconds_left}
        return json.dumps(head | fields)

    @classmethod
    def from_json(cls, text: str) -> "DoctorReport":
        fields = json.loads(text)
        if fields.get("version") != VERSION:
            raise ValueError(f"This report has version {fields.get('version')!r}, and safetrain reads {VERSION}.")
        findings = tuple(_build(Finding, finding) for finding in fields["findings"])
        return _build(cls, fields | {"diagnosis": _build(Diagnosis, fields | {"findings": findings})})


def format_mib(mib: float) -> str:
    return format_size(int(mib * MIB))


def format_duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.{0 if seconds >= 10 else 1}f} s"


def _build(kind: Any, fields: dict[str, Any]) -> Any:
    return kind(**{field.name: fields[field.name] for field in dataclasses.fields(kind)})
