"""Tells whether a noisy series keeps rising, from its local minima, which temporary allocations don't move."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence

Point = tuple[float, float]

GAPS = 4
"""The number of intervals between the low points of a full trend."""


@dataclasses.dataclass(frozen=True)
class Trend:
    """The low points of a series, and the rise that would be mere noise."""

    floors: list[Point]
    noise: float  # a total rise below this proves nothing

    @classmethod
    def of(cls, points: Sequence[Point], noise: float, *, aligned: bool) -> "Trend":
        """Cut a series into equal parts, and take the low point of each.

        Args:
            aligned: Whether the points lie between rounds, which makes the last one a low point too.
        """
        start, span = points[0][0], points[-1][0] - points[0][0]
        parts = GAPS if aligned else GAPS + 1
        groups = itertools.groupby(points, lambda point: min(int(parts * (point[0] - start) / (span or 1)), GAPS))
        return cls([min(group, key=lambda point: point[1]) for _, group in groups], noise)

    @property
    def rises(self) -> list[float]:
        return [later - earlier for (_, earlier), (_, later) in itertools.pairwise(self.floors)]

    @property
    def rise(self) -> float:
        return self.floors[-1][1] - self.floors[0][1]

    @property
    def steady(self) -> bool:
        """Whether the series rises in every part, and doesn't tail off as a warm-up does."""
        rises = self.rises
        return len(rises) == GAPS and min(rises) >= self.noise / GAPS and rises[-1] >= 0.4 * statistics.median(rises)

    @property
    def settled(self) -> bool:
        """Whether the series has stopped rising, or rose just once."""
        rising = [rise >= self.noise / GAPS for rise in self.rises]
        return not any(rising[GAPS // 2 :]) or (sum(rising) == 1 and not rising[-1])

    @property
    def rate(self) -> float:
        """The median slope, which one jump doesn't change."""
        slopes = [(y1 - y0) / (x1 - x0) for (x0, y0), (x1, y1) in itertools.pairwise(self.floors)]
        return statistics.median(slopes) if slopes else 0.0
