"""Keeps the cures, and the tracing of eager calls, on while any patch is in force, and says what they did."""

import atexit
import contextlib
import functools
import os
import sys
import time

from safetrain import packages
from safetrain.eager import log as eager_log
from safetrain.leaks.cure_log import Cure, CureLog
from safetrain.memory import Size
from safetrain.messages import tell
from safetrain.patching.imports import when_imported


class Curing:
    """The cures of one process. They begin once TensorFlow has been imported."""

    def __init__(self, memory_limit: Size | None) -> None:
        self.log = CureLog()
        self._memory_limit, self._started, self._pid = memory_limit, time.monotonic(), os.getpid()
        self._said: set[Cure] = set()
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        self._undo.callback(self.tell_what_is_new)
        self._undo.callback(atexit.unregister, atexit.register(self.tell_what_is_new))
        self._undo.callback(self.log.stop)
        self.log.start()
        eager_log.rows.clear()
        self._undo.callback(when_imported("tensorflow", self._begin))

    def stop(self) -> None:
        self._undo.close()

    def tell_what_is_new(self) -> None:
        """Print a line for each cure that has acted, and hasn't had one."""
        for cure, (sentence, line) in self.log.summary().items() if os.getpid() == self._pid else ():
            if cure not in self._said:
                self._said.add(cure)
                tell(f"cured{' at ' * bool(line)}{line}: {sentence}.")

    def _begin(self) -> None:
        from safetrain.cures.switch import Cures
        from safetrain.doctor.lookout import Lookout

        lookout = Lookout(self._memory_limit)
        cures = Cures(self._started, lookout.look)
        self._undo.enter_context(cures.in_force())
        self._undo.callback(lookout.close)
        for package in packages.KERAS:
            self._undo.callback(when_imported(package, functools.partial(self._trace_eager_calls, package)))
            self._undo.callback(when_imported(package, cures.note_import))

    def _trace_eager_calls(self, package: str) -> None:
        if sys.modules[package].backend.backend() == "tensorflow":
            from safetrain.eager import switch

            self._undo.enter_context(switch.calls_traced(package))
