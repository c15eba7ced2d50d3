"""The memory samples between two forced garbage collections, and the growth that they show.

A gauge is the name of one of a sample's measures: "used", "heap", "tensors" or "reserved".
"""

import dataclasses
import itertools
import statistics
from typing import TYPE_CHECKING

from safetrain.leaks.trend import GAPS, Trend
from safetrain.memory.sizes import MIB

if TYPE_CHECKING:
    from safetrain.leaks.candidates import Candidate

BLOCK_BYTES = 48  # a typical small Python object, which malloc doesn't see


@dataclasses.dataclass(frozen=True)
class Sample:
    """One reading of the process's memory."""

    at: float  # rounds or seconds
    used: int  # what the process costs the machine
    heap: int  # what malloc and Python have handed out and not got back
    tensors: int  # what oneDNN's pool has handed out and not got back
    tensors_peak: int
    reserved: int  # address space, which doesn't grow when a preallocated buffer fills up
    full_collections: int
    counts: dict[str, int]


@dataclasses.dataclass
class Window:
    """The samples of one interval of a run, and the candidate causes that were found in it."""

    samples: list[Sample]
    aligned: bool  # samples lie between rounds, rather than anywhere in a step
    collected: Sample | None = None  # after the collection that ended it
    trimmed: int = 0  # the bytes that malloc then gave back
    candidates: "list[Candidate]" = dataclasses.field(default_factory=list)

    @property
    def span(self) -> float:
        return self.samples[-1].at - self.samples[0].at

    @property
    def steps(self) -> int:
        return self.samples[-1].counts["steps"] - self.samples[0].counts["steps"]

    @property
    def noise(self) -> int:
        return (2 if self.aligned else 4) * MIB

    def trend(self, gauge: str) -> Trend:
        return self._trend(gauge, self._without_pool()[: len(self.samples)])

    def lasting(self, gauge: str) -> float:
        """Return the rise that a collection didn't take back, or 0 if that is within the noise."""
        trend = self.trend(gauge)
        (start, first), (end, last) = trend.floors[0], trend.floors[-1]
        rise = (last - first) * self.span / (end - start) if trend.steady else last - first
        if self.collected is not None:
            rise = min(rise, getattr(self._without_pool()[-1], gauge) - first)
        return rise if rise >= trend.noise else 0

    def gauge(self) -> str | None:
        """Return the gauge that shows lasting growth, if one does."""
        gauges = [name for name in ("tensors", "heap") if self.lasting(name)]
        if self.lasting("used") and self.lasting("reserved") and not self.garbage():
            gauges.append("used")
        return max(gauges, key=lambda name: self.trend(name).steady, default=None)

    def growth(self) -> float:
        """Return the bytes that the process gained for good."""
        return self.lasting("used") if self.gauge() == "used" else self.lasting("tensors") + self.lasting("heap")

    def is_steady(self) -> bool:
        return any(self.trend(gauge).steady for gauge in ("heap", "tensors"))

    def garbage(self) -> float:
        """Return the bytes that would pile up in cycles over this window, at the rate seen between collections."""
        runs = [list(run) for _, run in itertools.groupby(self._without_pool(), lambda sample: sample.full_collections)]
        rates = [0.0]
        for run, following in itertools.pairwise(runs):
            span = run[-1].at - run[0].at
            freed = run[-1].heap + run[-1].tensors - following[0].heap - following[0].tensors
            long_enough = span >= (GAPS if self.aligned else self.span / 5)
            rising = [trend.rate for gauge in ("heap", "tensors") if (trend := self._trend(gauge, run)).steady]
            if long_enough and rising and freed >= max(2 * self.noise, span * max(rising) / 4):
                rates.append(min(freed / span, sum(rising)))
        return max(rates) * self.span

    def moved(self) -> bool:
        """Say whether anything rose far enough to be worth a collection and a census."""
        rose = any(self.trend(gauge).rise >= self.noise for gauge in ("heap", "tensors"))
        return rose or bool(self.gauge() or self.garbage())

    def _trend(self, gauge: str, samples: list[Sample]) -> Trend:
        noise = self.noise if gauge in ("heap", "tensors") else 16 * MIB
        return Trend.of([(sample.at, getattr(sample, gauge)) for sample in samples], noise, aligned=self.aligned)

    def _without_pool(self) -> list[Sample]:
        """Return all samples, less the growth of oneDNN's pool: `tensors` already counts what is in use there."""
        samples = [*self.samples, *filter(None, [self.collected])]
        first, last = samples[0], samples[-1]
        if first.tensors_peak == last.tensors_peak:
            return samples
        usual = statistics.median(later.heap - earlier.heap for earlier, later in itertools.pairwise(samples))
        pool, result = 0, [first]
        for earlier, later in itertools.pairwise(samples):
            jump = int(later.heap - earlier.heap - usual)
            if later.tensors_peak > earlier.tensors_peak and jump > earlier.tensors_peak / 2:  # it doubles
                pool = min(pool + jump, 3 * last.tensors_peak)
            touched = later.tensors_peak - first.tensors_peak
            result.append(dataclasses.replace(later, heap=later.heap - pool, used=later.used - touched))
        return result
