"""When a checkpoint is due."""

import re
import time
from dataclasses import dataclass, field
from typing import Any

from safetrain import arguments

_SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}


@dataclass
class Schedule:
    """A rule for when to save: every so many steps or seconds; with neither, every epoch."""

    steps: int | None = None
    seconds: float | None = None
    _last_save: float = field(default_factory=time.monotonic, init=False)

    @classmethod
    def parse(cls, every: Any) -> "Schedule":
        if not isinstance(every, str):
            return cls(steps=arguments.count("checkpoint_every", every))
        if every == "epoch":
            return cls()
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*", every.lower())
        unit = match and (match[2].removesuffix("s") if len(match[2]) > 2 else match[2])
        if not match or unit not in _SECONDS or not float(match[1]):
            raise ValueError(
                f'`checkpoint_every` must be "epoch", a number of steps such as 500, or a time such as "10min", '
                f"but is {every!r}."
            )
        return cls(seconds=float(match[1]) * _SECONDS[unit])

    def steps_left(self, done: int) -> int | None:
        return self.steps and self.steps - done % self.steps

    def due_after_block(self, done: int) -> bool:
        if self.seconds:
            return time.monotonic() - self._last_save >= self.seconds
        return self.steps is not None and done % self.steps == 0

    @property
    def due_after_epoch(self) -> bool:
        return not (self.steps or self.seconds)

    def saved(self) -> None:
        self._last_save = time.monotonic()
