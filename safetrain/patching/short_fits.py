"""Which of a patched script's fits aren't saved. Training a short one again costs less than thousands of files."""

import math

from safetrain.data.inputs import DEFAULT_BATCH_SIZE
from safetrain.data.table import Table
from safetrain.loop.fit_arguments import FitArguments
from safetrain.resume.ledger import Ledger

_ALWAYS_SAVED = 32
_SHORT_SECONDS = 1.0


def is_left_out(ledger: Ledger, is_short: bool) -> bool:
    """Tell whether the next fit goes unsaved, and count it if so."""
    if is_left := is_short and ledger.count >= _ALWAYS_SAVED and not ledger.expects_a_fit():
        ledger.pass_over()
    return is_left


def short_work(work: float, seconds: float) -> float:
    """Return how much work is a short fit for a model that has just done `work` in so many seconds."""
    return 0 if math.isinf(work) else work * _SHORT_SECONDS / max(seconds, 1e-6)


def work_of(given: FitArguments) -> float:
    """Return a fit's number of steps, or infinity where only reading the data would show it."""
    how, data = given.batching, given.data
    if how.steps:
        return how.steps * len(given.epochs)
    if not isinstance(data, Table):
        return math.inf
    return math.ceil(len(data.rows) / (how.batch_size or DEFAULT_BATCH_SIZE)) * len(given.epochs)
