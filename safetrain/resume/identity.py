"""What makes a run the same run: it computes the same thing, on the same data, from the same start.

Checkpoints store these entries. A release may add entries, but must never change how an existing one is spelled.
"""

import functools
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from safetrain._private import editions, models
from safetrain.data.source import SourceIdentity
from safetrain.errors import CheckpointError
from safetrain.introspection.walk import spelled
from safetrain.messages import warn
from safetrain.resume import format_1, settings, start_weights
from safetrain.resume.run import Run
from safetrain.resume.series import Series
from safetrain.state import checkpoints
from safetrain.state.archive import Archive
from safetrain.variables import name_of, raw, view
from safetrain.version import __version__

# A weight of each run that this process has trained, by the run's id.
_trained: weakref.WeakValueDictionary[str, tf.Variable] = weakref.WeakValueDictionary()


class Identity:
    """The entries that describe this run, and their comparison with a checkpoint's.

    Make it before any hook has run or any data is read. Without a checkpoint directory it reads nothing until an
    emergency, and so leaves out what only the start could show.
    """

    def __init__(self, run: Run, series: Series) -> None:
        self._run, self._series = run, series
        saved = series.resuming.state if series.resuming else {}
        self._id = saved.get("start", {}).get("id") or os.urandom(8).hex()
        self._initial: dict[str, Any] = {}
        self._start: dict[str, Any] = {"id": self._id}
        self.is_underway = False
        """Whether this very model has trained in this run already, as when a notebook's cell is run again."""
        if series.store:
            tracked = run.runners.tracked()
            self.is_underway = any(raw(weight) is _trained.get(self._id) for weight in tracked.all_weights[:1])
            self._initial = initial_values(list(tracked.optimizers.values()), run.runners.read_by_step().values)
            self._start |= {
                "settings": settings.describe(run),
                "data": {name + key: each for name, data in self._data.items() for key, each in data.contents.items()},
                "weights": start_weights.checksums(tracked),
                "global seed": models.global_seed(),
                "follows": series.follows,
            }

    def to_stored(self) -> dict[str, Any]:
        """Return a checkpoint's entries. Those of the start stay the first run's."""
        saved = self._series.resuming.state if self._series.resuming else {}
        self.note_trained()
        return {
            "identity": saved.get("identity") or self.data_and_arguments,
            "start": saved.get("start") or (self._start if not saved else {"id": self._id}),
            **self.data_order(),
            "graphs": {"made by": self._libraries(), **self._pipelines, **self._computations()},
        }

    def note_trained(self) -> None:
        """Remember that this model holds this run's weights, for `is_underway`."""
        for weight in self._run.runners.tracked().all_weights[:1]:
            _trained[self._id] = raw(weight)

    def check_start(self, found: Archive) -> None:
        """Refuse a checkpoint whose data, settings or start are another run's. It takes no trace."""
        saved = found.state.get("start", {})
        refuse_if(found, difference(found.state["identity"], self.data_and_arguments))
        changed = {
            spelled(root, each["path"]) for root, stored in found.state.get("python", {}).items() for each in stored
        }
        data = {name: each for name, each in self._start["data"].items() if name not in changed}
        refuse_if(found, difference(saved.get("data", {}), data))
        present = self._start["settings"]
        if self.is_underway:  # callbacks may have changed its layers and themselves
            present = {name: each for name, each in present.items() if name.startswith(("loss", "optimizer"))}
        refuse_if(found, difference(saved.get("settings", {}), present))
        if found is self._series.resuming:
            self._compare_graphs(found, self._pipelines)
            self._check_lineage(found, saved)
            self._check_weights(found, saved)

    def check_traced(self, found: Archive) -> None:
        """Refuse one whose variables, or whose traced steps, are another run's."""
        runners, is_resumed = self._run.runners, found is self._series.resuming
        if "number of layers" in found.state["identity"] and not found.state.get("alterations", {}).get("any"):
            present = format_1.describe_model(runners.tracked(), getattr(runners.model, "__dict__", {}).get("loss"))
            refuse_if(found, difference(found.state["identity"], present))
        if is_resumed or not found.state.get("alterations", {}).get("any"):
            refuse_if(found, checkpoints.mismatch(found, self._run.tracked_as_in(found)))
        if is_resumed:
            self._compare_graphs(found, self._computations())

    @functools.cached_property
    def data_and_arguments(self) -> dict[str, Any]:
        """The entries that need no trace, and that all workers must share."""
        data = {name: each.fingerprint for name, each in self._data.items()}
        return {"validation data": "none", **data, **self._run.settings, **self._initial}

    def data_order(self) -> dict[str, Any]:
        """Return the entries on the order of the data. Another order makes a resume inexact, but no other run."""
        return {
            "orders": [each.order for each in self._data.values()],
            "shuffle seeds": [seeds for each in self._data.values() for seeds in each.shuffle_seeds],
        }

    @functools.cached_property
    def _data(self) -> dict[str, SourceIdentity]:
        return {name: source.identity() for name, source in self._run.sources.items()}

    def _check_lineage(self, found: Archive, saved: dict[str, Any]) -> None:
        if saved.get("follows") and self._series.follows and saved["follows"] != self._series.follows:
            refuse_if(
                found,
                "it began where an earlier fit of this trainer ended, and that fit has since moved on. To train "
                f"this phase again from there, remove the files safetrain-{self._series.name}-* and any later ones",
            )

    def _check_weights(self, found: Archive, saved: dict[str, Any]) -> None:
        then, now, seed = saved.get("weights", []), self._start["weights"], self._start["global seed"]
        if self.is_underway or len(then) != len(now) or then == now:
            return
        differing = [position for position in range(len(now)) if then[position] != now[position]]
        weight = start_weights.set_by_the_program(self._run.runners.tracked(), differing)
        fault = weight is not None and f"it started from other weights than this run has put in `{name_of(weight)}`"
        if fault and seed is not None and seed == saved["global seed"]:
            refuse_if(found, fault)
        elif None not in (seed, saved["global seed"]) and seed != saved["global seed"]:
            fault = f"it started from the global seed {saved['global seed']}, and this run's is {seed}"
        if fault:  # an unseeded program may set other weights each time, and still be the same program
            warn(f"{found.path} may belong to another run: {fault}. It is resumed. If it does, use another directory.")

    def _compare_graphs(self, found: Archive, present: dict[str, str]) -> None:
        saved = found.state.get("graphs", {})
        if saved.get("made by") == self._libraries():
            name = next((name for name in present if saved.get(name, present[name]) != present[name]), None)
            refuse_if(
                found,
                name
                and f"its {name.split(' on ')[0]} computes something else than this run's. The code, or a value "
                "that it reads, has changed; a value that is drawn at random needs a seed",
            )

    @functools.cached_property
    def _pipelines(self) -> dict[str, str]:
        return {f"{name} pipeline": each.computation for name, each in self._data.items() if each.computation}

    def _computations(self) -> dict[str, str]:
        return {name: digest for runner in self._run.active for name, digest in runner.fingerprint().items()}

    def _libraries(self) -> str:
        """Name all that has a say in a graph, beside the user. Graphs are compared only where these agree."""
        replicas = tf.distribute.get_strategy().num_replicas_in_sync, self._run.runner.batch_rules.sharing
        versions = f"{__version__} {tf.__version__} {editions.of(self._run.model).keras.__version__}"
        return f"{versions} {self._run.runner.device.is_gpu} {replicas}"


def refuse_if(found: Archive, fault: str | None) -> None:
    if fault:
        raise CheckpointError(
            f"{found.path} belongs to another run: {fault}. It has been left as it is. Give each run its own "
            "`checkpoint_dir`; to start one from this run's weights, call safetrain.load_weights(model, directory) "
            "first. For the phases of one run, such as fine-tuning, keep one trainer and call its `fit` again."
        )


def initial_values(optimizers: Sequence[keras.Optimizer], step_values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the learning rates and the numbers that a step reads; nothing after a step, as callbacks change them."""
    if not optimizers or any(view(optimizer.iterations) for optimizer in optimizers):
        return {}
    rates = [editions.optimizer(optimizer).learning_rate() for optimizer in optimizers]
    held = {
        f"optimizer {number}'s first {name}": value
        for number, optimizer in enumerate(optimizers, 1)
        for name, value in editions.optimizer(optimizer).settings_in_variables().items()
    }
    numbers = {
        name: value
        for name, value in step_values.items()
        if isinstance(value, (int, float)) and name.split(".")[-1] != "built"
    }
    read = {f"step's `{name}`": repr(value) for name, value in numbers.items()}
    return {"first learning rate": rates, **held, **read}


def difference(saved: dict[str, Any], present: dict[str, Any]) -> str | None:
    """Name the first entry that differs. One that only one side knows is no difference."""
    differing = (name for name in present if name in saved and saved[name] != present[name])
    return next((f"its {name} is {saved[name]}, and this run's is {present[name]}" for name in differing), None)
