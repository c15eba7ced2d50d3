"""A fit in Keras's own loop, described as a `Run`, so that it is saved and recognised as any other fit is."""

import contextlib
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from safetrain._private import distribution, editions
from safetrain._private.editions import kinds
from safetrain.data import nests
from safetrain.data.feed import EpochRules, Feed
from safetrain.data.inputs import Batching, data_of, open_feed, stream_kind
from safetrain.data.pipeline_info import PipelineInfo
from safetrain.data.source import Consumed, OutsideState, Source, SourceIdentity
from safetrain.distribute.workers import Workers
from safetrain.fingerprints.values import digest
from safetrain.introspection.owners import OwnerScan
from safetrain.loop.fit_arguments import epoch_range
from safetrain.resume.run import Run
from safetrain.state.tracked import Tracked
from safetrain.tracing.devices import Device
from safetrain.tracing.plans import Plan
from safetrain.variables import global_seed_state

_SETTINGS = ("batch_size", "steps_per_epoch", "shuffle", "class_weight", "validation_split")
_OF_VALIDATION = ("validation_freq", "validation_steps")


def keras_run(model: Any, given: Mapping[str, Any], callbacks: Sequence[Any], stack: contextlib.ExitStack) -> Run:
    """Return the run of a `fit` with these arguments, defaults included. No data is read."""
    inputs = [Unread((given["x"], given["y"], given["sample_weight"]), given, model, is_training=True)]
    if (held_out := given["validation_data"]) is not None:
        inputs.append(Unread(keras.utils.unpack_x_y_sample_weight(held_out), given, model, is_training=False))
    feeds = [stack.enter_context(Feed(each, None, EpochRules(), look_ahead=0, sharing=None)) for each in inputs]
    steps, is_validated = cast(Any, _KerasSteps(model)), held_out is not None or given["validation_split"]
    return Run(
        model,
        steps,
        [steps],
        feeds,
        cast(Any, types.SimpleNamespace(callbacks=list(callbacks))),
        epoch_range(given["initial_epoch"], given["epochs"]),
        {name: str(given[name]) for name in _SETTINGS},
        {name: given[name] for name in _OF_VALIDATION if is_validated},
    )


def workers_of(model: Any) -> Workers:
    strategy = getattr(model, "distribute_strategy", None)
    is_a_cluster = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    return Workers(*distribution.place_among_workers(strategy)) if is_a_cluster else Workers()


class _KerasSteps:
    """The steps that Keras runs itself. It answers what checkpoints ask of `Runners` and of a `Runner`.

    They count as eager, since no trace of ours shows what they compute.
    """

    is_eager, plan, device = True, Plan(), Device()
    batch_rules = types.SimpleNamespace(sharing=None)

    def __init__(self, model: Any) -> None:
        self.model, self.workers = model, workers_of(model)
        self.roots = {"model": model, "model.train_step": model.train_step}
        self.track = {"torch": _TorchGenerator()} if "torch" in sys.modules and _backend(model) == "torch" else {}

    def tracked(self, *, for_checkpoint: bool = False) -> Tracked:
        scratch = self.model.metrics  # which each epoch begins afresh
        return Tracked.of(self.roots, self.track, metrics=[], captured=[global_seed_state()], scratch=scratch)

    def metrics(self) -> list[Any]:
        return list(self.model.metrics)

    def read_by_step(self) -> OwnerScan:
        return OwnerScan({})

    def tracing_within(self, scope: object) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def first_trace(self) -> None: ...

    def trace_now(self, *, anew: bool = False) -> None: ...

    def why_inexact(self) -> None: ...


class _TorchGenerator:
    """PyTorch's global generator, from which its loaders and its own layers draw."""

    def get_state(self) -> np.ndarray:
        return sys.modules["torch"].get_rng_state().numpy()

    def set_state(self, state: np.ndarray) -> None:
        sys.modules["torch"].set_rng_state(sys.modules["torch"].from_numpy(state.copy()))


class Unread(Source):
    """An input that Keras reads. Our own source for it, if there is one, describes it."""

    def __init__(self, parts: Sequence[Any], given: Mapping[str, Any], model: Any, *, is_training: bool) -> None:
        self._is_training = is_training
        self._can_skip_epochs = editions.of(model) is editions.DEFAULT
        self._is_shuffled, self._is_capped = is_training and bool(given["shuffle"]), bool(given["steps_per_epoch"])
        self.data = parts[0] if (behind := distribution.dataset_behind(parts[0])) is None else behind
        self._own: Source | None = None
        self._arrays: str | None = None
        with contextlib.suppress(Exception):  # which may be why the fit is Keras's
            how = Batching(behaviour=editions.of(model).behaviour)
            self._own = open_feed(data_of(self.data, *parts[1:], behaviour=how.behaviour), how).source
        with contextlib.suppress(Exception):
            if self._own is None and stream_kind(self.data) is None:
                leaves = (each for each in nests.flatten(tuple(parts))[0] if each is not None)
                self._arrays = digest(map(_as_array, leaves))

    @property
    def is_described(self) -> bool:
        return bool(self._own or self._arrays)

    @property
    def can_be_replayed(self) -> bool:
        """Whether going through the skipped epochs brings Keras's iterator to where it was."""
        if isinstance(self.data, tf.data.Dataset):
            return self._can_skip_epochs and (self._is_capped or int(self.data.cardinality()) >= 0)
        return self._can_skip_epochs and self.is_described and stream_kind(self.data) is None

    @property
    def must_be_read_again(self) -> bool:
        """Whether its batches must be read for that, and not only its passes begun."""
        is_a_pipeline = isinstance(self.data, tf.data.Dataset)
        moves_on = is_a_pipeline and ((info := PipelineInfo(self.data)).shuffles_lazily or bool(info.written))
        moves_on = moves_on or (is_a_pipeline and len(info.reshuffles) > len(info.reshuffled_on_opening))
        return self._is_capped or moves_on or (is_a_pipeline and keras.backend.backend() != "tensorflow")

    def identity(self) -> SourceIdentity:
        return self._own.identity() if self._own else SourceIdentity(f"a {type(self.data).__name__}")

    def consumed(self) -> Consumed:
        return self._own.consumed() if self._own else Consumed({"arrays": self._arrays or "unknown"})

    def outside_state(self) -> OutsideState:
        return OutsideState(python=self.data) if isinstance(self.data, kinds.Sequence) else OutsideState()

    def why_inexact(self, *, has_changed: bool = False) -> str | None:
        if not self.is_described:
            return (
                f"its {type(self.data).__name__} can be neither compared nor rewound. Use arrays or a tf.data.Dataset"
            )
        is_seeded_by_torch = hasattr(self.data, "sampler") and getattr(self.data, "generator", None) is None
        if is_seeded_by_torch and keras.backend.backend() == "torch" and not self._is_capped:
            return None
        if reason := self._own and self._own.why_inexact():
            return reason
        is_a_pipeline = isinstance(self.data, tf.data.Dataset)
        moves_on = bool((info := PipelineInfo(self.data)).reshuffles or info.written) if is_a_pipeline else False
        is_by_tensorflow = self._is_shuffled and stream_kind(self.data) is None
        if (self._is_training and self.can_be_replayed) or not (
            moves_on or is_by_tensorflow or (self._is_training and self._is_capped)
        ):
            return None
        return "Keras's own loop reads its data, and can't go back to an epoch's order. Give the data a fixed order"

    def close(self) -> None:
        if self._own:
            self._own.close()

    def layouts(self, most: int) -> list[Any]:
        return []

    def seek(self, data_pass: int, index: int = 0) -> None: ...

    def read(self, budget: int | None, *, singly: bool = False) -> None: ...


def _backend(model: Any) -> str:
    return str(editions.of(model).keras.backend.backend())


def _as_array(value: Any) -> np.ndarray:
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype.hasobject and not array.ndim:
        raise TypeError(f"A {type(value).__name__} is no array.")
    return array
