"""The warning that a script of very many fits will fill its directory."""

import shutil

from safetrain.memory import format_size
from safetrain.messages import warn
from safetrain.resume.series import Series

# Phases are few, and folds about ten. More fits than these are a loop, whose end nothing shows.
_PHASES, _FOLDS, _ENOUGH_TO_TELL = 6, 20, 3
_SMALL_FIT, _SMALL_DIRECTORY, _HORIZON = 1 << 20, 256 << 20, 100


class Growth:
    """The disk that a run's fits take, one after another."""

    def __init__(self) -> None:
        self._fits = self._in_a_row = 0
        self._has_warned = False

    def note(self, series: Series, *, has_grown: bool) -> None:
        """Count a fit that has ended, and warn once if many more are likely."""
        assert series.store is not None and series.run is not None
        self._fits += 1
        self._in_a_row = self._in_a_row + 1 if series.run["follows"] else 1
        if self._has_warned or not has_grown or self._fits < _ENOUGH_TO_TELL:
            return
        size, free = series.store.nbytes() + series.store.shared.written, shutil.disk_usage(series.store.directory).free
        is_a_loop = self._in_a_row >= _PHASES and size >= _SMALL_FIT
        if is_a_loop or (self._fits >= _FOLDS and size * self._fits >= _SMALL_DIRECTORY) or free < size * _FOLDS:
            self._has_warned = True
            warn(
                f"Each fit keeps its own checkpoints, so {series.store.directory} grows by {format_size(size)} a fit: "
                f"to {format_size(size * _HORIZON)} after {_HORIZON}, with {format_size(free)} free. To keep two in "
                "all, make the loop around the fits `for epoch in safetrain.Checkpoint(track=[model]).range(epochs):`."
            )
