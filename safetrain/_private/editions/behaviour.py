"""The forms in which an edition tells the rest of safetrain how its own methods behave."""

from typing import NamedTuple

SETTING = "setting:"
"""How the name begins of an optimizer's variable that holds a setting, such as a `beta_1`."""


class KerasBehaviour(NamedTuple):
    """The ways in which an edition's `fit` and its kin treat the data that they are given."""

    repacks_batches: bool = False
    """A generator's or a lone batch becomes (x,), (x, y) or (x, y, weights), with tuples for lists and `floatx`."""
    combines_weights: bool = False
    """`sample_weight` goes to the loss as it is given, and `class_weight` multiplies it."""
    cuts_executions: bool = False
    """An epoch may end in the middle of `steps_per_execution` steps."""
    runs_out: bool = False
    """Data is begun again only where the epochs are known to need that, and training ends when it gives too little."""
    takes_lists: bool = False
    """A list of numbers or of text, or a list of such lists, is an array."""
    moves_batches: bool = False
    """`shuffle="batch"` shuffles the order of the batches too."""
    rounds_steps_up: bool = False
    """A count of steps may be a fraction."""
    sorts_logs: bool = True
    warns_of_shuffle: bool = True
    """Whether even the default `shuffle=True` is remarked on, for data that sets its own order."""


class LoaderOptions(NamedTuple):
    """The options for reading the batches of a Sequence."""

    workers: int = 1
    use_multiprocessing: bool = False
    max_queue_size: int = 10


class Keras2Arguments(NamedTuple):
    """The arguments of one call that only Keras 2's methods have."""

    loading: LoaderOptions = LoaderOptions()
    reset_metrics: bool = True
