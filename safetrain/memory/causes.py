"""Why memory is over: did it rise over many steps, in one step, in a callback, or while a batch was awaited?"""

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from safetrain.memory.sizes import MIB, format_size

HOW_TO_FIND_A_LEAK = "To find a leak, use `safetrain doctor` or `safetrain.diagnose`."
LARGE_RISE = 32 * MIB
_NOISE = 16 * MIB
_MANY_RISES = 4


class Named:
    """The cause of growth that a patch has found by watching the script, which is better than any guess."""

    sentence: str | None = None
    is_coming = False


class Cause(NamedTuple):
    """An account of what took the memory and what to do, in sentences."""

    text: str
    restart_helps: bool = True
    """Whether a new process would get further under the same limit."""
    is_growth: bool = False


class Activity(NamedTuple):
    """One thing that a program does between two checks."""

    when: str
    """Words that follow "Memory rose", such as "in one step"."""
    advice: Callable[[int], str] | None = None
    """The fix for a rise of so many bytes. None for work that is repeated, and so should need no more memory."""
    is_callback: bool = False
    is_wait: bool = False


def _one_allocation(rise: int) -> str:
    return "Look there for one large allocation, such as too large a `batch_size`, or data that is loaded whole."


UNKNOWN = Activity("between two checks", _one_allocation)


@dataclass
class _Share:
    """The lasting rises that one activity has had."""

    nbytes: int = 0
    count: int = 0


class Ledger:
    """The rises of a run's memory, each put down to what the program was doing. A stretch lies between two checks."""

    _first_start: int | None = None

    def __init__(self, used: int) -> None:
        if Ledger._first_start is None:
            Ledger._first_start = used
        self.start = self._high = self._peak = used
        self.inherited = used - Ledger._first_start
        """What the process has gained since its first run began."""
        self._shares: collections.defaultdict[Activity, _Share] = collections.defaultdict(_Share)
        self._stretch: collections.Counter[Activity] = collections.Counter()

    @property
    def rise(self) -> int:
        return max(self._high, self._peak) - self.start

    def rise_during(self, activity: Activity) -> int:
        return self._stretch[activity]

    def note(self, used: int, activity: Activity) -> None:
        """Take a reading within a stretch."""
        if used > self._peak:
            self._stretch[activity] += used - self._peak
            self._peak = used

    def close_stretch(self, used: int) -> None:
        """Take the reading of a check, which shows what has lasted."""
        if (rise := used - self._high) >= MIB // 4:
            for activity, nbytes in self._stretch.items():
                self._shares[activity].nbytes += rise * nbytes // self._stretch.total()
            for activity, _ in self._stretch.most_common(1):
                self._shares[activity].count += 1
            self._high = used
        self._stretch.clear()
        self._peak = used

    def cause(self, data_bytes: int = 0) -> Cause:
        """Judge the present stretch beside the earlier ones. The user's data holds `data_bytes`."""
        last, total = max(0, self._peak - self._high), self.rise
        repeated = {
            activity: share for activity, share in self._shares.items() if not activity.advice or share.count > 2
        }
        growth = sum(share.nbytes for share in repeated.values())
        rises = sum(share.count for share in repeated.values())
        if rises >= _MANY_RISES and growth >= min(_NOISE, total / 4) and last < growth:
            activity, share = max(repeated.items(), key=lambda item: item[1].nbytes)
            # A small rise is seen late, and so says little about where it happened.
            is_placed = activity.is_callback and share.nbytes >= share.count * LARGE_RISE
            return Cause(f"Most of that was {activity.when}." if is_placed else "", is_growth=True)
        if data_bytes > total and data_bytes > self._peak / 3:
            return Cause(
                f"The data takes {format_size(data_bytes)} of that. Leave it on disk: pass np.load(path, "
                'mmap_mode="r"), safetrain.shards(paths), or a data set of h5py or zarr.',
                restart_helps=self.inherited - data_bytes > LARGE_RISE,
            )
        if total < max(MIB, min(LARGE_RISE, self.inherited - data_bytes)):
            return Cause(
                f"It held {format_size(self.start)} of that before this began. If earlier runs have left it, call "
                "`safetrain.cleanup()` between them.",
                is_growth=True,
            )
        totals = collections.Counter({activity: share.nbytes for activity, share in self._shares.items()})
        [(activity, rise)] = (self._stretch if last >= total / 4 else totals + self._stretch).most_common(1)
        if activity.advice is None:
            return Cause("", is_growth=True)
        return Cause(
            f"Memory rose by {format_size(rise)} {activity.when}. {activity.advice(rise)}",
            restart_helps=growth + max(0, self.inherited - data_bytes) > LARGE_RISE,
        )
