"""Says when a script under `--checkpoint-dir` leaves its work to another Python program, which isn't patched."""

import contextlib
from pathlib import Path

import psutil

from safetrain.messages import tell
from safetrain.state.status import Status

_LEAST_CPU_SECONDS = 30


class OtherPrograms:
    """The supervisor's look at the descendants of a script that hasn't begun to train."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._before = directory, Status.read(directory)
        self._is_settled = False

    def look(self, script: int) -> None:
        if self._has_trained():
            return
        with contextlib.suppress(psutil.Error):
            own = psutil.Process(script).cmdline()
            for each in psutil.Process(script).children(recursive=True):
                words = each.cmdline()
                is_a_worker = words == own or any("multiprocessing" in word or "loky" in word for word in words)
                if "python" in each.name().lower() and not is_a_worker and each.cpu_times().user > _LEAST_CPU_SECONDS:
                    self._is_settled = True
                    tell(
                        f"the script runs another program, `{' '.join(words[1:])[:100]}`, whose fits aren't saved. "
                        "If that trains, start it with `safetrain run --checkpoint-dir`."
                    )
                    return

    def _has_trained(self) -> bool:
        self._is_settled = self._is_settled or Status.read(self._directory) != self._before
        return self._is_settled
