"""`safetrain-status.json`: how the directory's run is doing, for whoever watches from outside. No run reads it."""

import contextlib
import dataclasses
import json
import os
import socket
import time
from pathlib import Path
from typing import Literal

import psutil

from safetrain.memory import format_size
from safetrain.memory.growth import roughly
from safetrain.memory.tree import is_alive

FORMAT = 1
NAME = "safetrain-status.json"
SECONDS_BETWEEN_WRITES = 3.0
_SECONDS_OF_SILENCE = 120  # with room for a mount's delay, and for clocks that disagree


@dataclasses.dataclass
class Status:
    """One fit or loop at one moment. docs/checkpoint-format.md lists the keys."""

    series: str
    unit: str
    epoch: int
    epochs: int
    step: int = 0
    steps: int | None = None
    seconds_left: float | None = None
    memory: int = 0
    limit: int | None = None
    stall: str | None = None
    ended: str | None = None
    directory: str = ""
    updated: float = dataclasses.field(default_factory=time.time)
    host: str = dataclasses.field(default_factory=socket.gethostname)
    pid: int = dataclasses.field(default_factory=os.getpid)
    started: float = dataclasses.field(default_factory=lambda: psutil.Process().create_time())

    @classmethod
    def read(cls, directory: Path) -> "Status | None":
        for _ in range(3):  # the run may be writing it
            with contextlib.suppress(ValueError, TypeError, LookupError):
                try:
                    stored = json.loads((directory / NAME).read_text())
                except OSError:
                    return None
                status = cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls)})
                status.facts(status.state(directory))  # which fails on a value of another type
                return status if stored["format"] <= FORMAT else None
            time.sleep(0.02)
        return None

    def write(self, directory: Path) -> None:
        """Write it in place: a draft that comes and goes would break a callback's copy of the directory."""
        with contextlib.suppress(OSError):
            (directory / NAME).write_text(json.dumps({"format": FORMAT, **vars(self)}))

    def state(self, directory: Path) -> Literal["alive", "dead", "ended", "copied"]:
        """Tell whether its process is still there; on another machine, by the age of the file."""
        is_alive_now = time.time() - self.updated < _SECONDS_OF_SILENCE and not self.ended
        if self.host == socket.gethostname():
            with contextlib.suppress(OSError):
                if not os.path.samefile(self.directory, directory):
                    return "copied"
            try:
                process = psutil.Process(self.pid)
                is_alive_now = is_alive(process) and abs(process.create_time() - self.started) < 2
            except psutil.Error:
                is_alive_now = False
        return "alive" if is_alive_now else "ended" if self.ended else "dead"

    def facts(self, state: str) -> dict[str, str]:
        """Return it in words, by label."""
        seen, process = f"{clock_time(self.updated)}", f"process {self.pid} on {self.host}"
        run = {
            "alive": f"alive, as {process}" + f"; its last {self.series} {self.ended} at {seen}" * bool(self.ended),
            "ended": f"not running; {self.series} {self.ended} at {seen}",
            "dead": f"dead, as after a kill; {process} was last seen at {seen}",
            "copied": f"not running here; this was copied from {self.directory} after {seen}",
        }[state]
        is_going = state == "alive" and not self.ended
        facts = {
            "run": run,
            "at": self.place(),
            "time left": f"about {roughly(self.seconds_left)}" if is_going and self.seconds_left is not None else "",
            "memory": format_size(self.memory) + (f" of {format_size(self.limit)}" if self.limit else ""),
            "stalled": self.stall or "",
        }
        return {label: text for label, text in facts.items() if text}

    def place(self) -> str:
        step = f", step {self.step:,}" + (f" of {self.steps:,}" if self.steps else "")
        return f"{self.unit} {min(self.epoch + 1, self.epochs):,} of {self.epochs:,}{step * bool(self.step)}"


def clock_time(at: float) -> str:
    return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(at))} ({roughly(time.time() - at)} ago)"
