"""All that a fit consumes beside its model: its arguments, its data, its callbacks, and what its traces compute."""

import contextlib
import functools
import json
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from safetrain._private import editions, models
from safetrain.data.source import Source
from safetrain.fingerprints.computation import Computation
from safetrain.fingerprints.values import checksum
from safetrain.introspection import lookups
from safetrain.introspection.generators import generators_of, get_state, global_generators
from safetrain.introspection.libraries import is_followed
from safetrain.introspection.uses import Uses
from safetrain.resume import code, older_formats, roles
from safetrain.resume.entries import Entries
from safetrain.resume.files import Names, first_lost
from safetrain.resume.identity import Description, Identity, compiled
from safetrain.resume.python_state import Held
from safetrain.resume.reads import ReadFiles
from safetrain.resume.run import Run
from safetrain.resume.settings import Settings
from safetrain.state.shared import Shared
from safetrain.steps.runner import Runner
from safetrain.variables import handles_of, variables_of
from safetrain.version import __version__

_OF_A_DATA_SET = ("__getitem__", "__len__", "__iter__", "num_batches", "on_epoch_begin", "on_epoch_end")
_HOW_IT_IS_READ = ("_workers", "_use_multiprocessing", "_max_queue_size", "index_generator", "directory")
# With these, code draws from a generator that no seed of the program's need reach.
_OWN_RANDOMNESS = ("default_rng", "RandomState", "Random", "SystemRandom", "urandom", "uuid4", "time", "seed")

_computations: weakref.WeakKeyDictionary[tf.Graph, dict[str, Any]] = weakref.WeakKeyDictionary()


class FitIdentity(Identity):
    """The description of a fit. `note_first_batches` completes it."""

    def __init__(self, run: Run) -> None:
        functions = {name: each for name, each in run.runners.roots.items() if not name.startswith("model")}
        super().__init__(run.runners.tracked(), run.epochs.stop, compiled(run.runner.model), functions)
        self._run, self._sources = run, {name: source.identity() for name, source in run.sources.items()}
        described = self.description
        described["entries"] |= data_and_arguments(run)
        described["start"]["initial_epoch"] = run.epochs.start
        if run.runner.is_eager:
            described["evidence"]["model's wiring"] = [libraries(run), _wiring(run.model)]
        self._orders: list[Any] = []
        self._python: list[Any] = []
        self._data_code = [self._add_data(name, source) for name, source in run.sources.items()]
        callbacks, self._spelled, steering, imports = roles.describe(
            run.callbacks.callbacks, run.model, [self._model.uses, *self._data_code], self._owned
        )
        described["callbacks"] = [*callbacks, *_of_validation(run, callbacks)]
        self.may_write_files = any(each["role"] != "reports" for each in callbacks)
        self.reads = ReadFiles(steering, imports, self.names(Held(run))) if steering else None
        self._generators = self._states_of_generators()

    def note_first_batches(self) -> None:
        """Add the batches that were read to find their layout, with all else that may have had a say in them."""
        uses, source = self._data_code[0], self._run.feed.source
        draws_unseen = not uses.names.isdisjoint(_OWN_RANDOMNESS) or (
            "random" in uses.names and "tf" in uses.names and models.global_seed() is None
        )
        after = self._states_of_generators()
        moved = [state for name, state in self._generators.items() if after.get(name) != state]
        # No checkpoint has the place of a stream that keeps its own, so after a restored fit it is elsewhere.
        keeps_its_place = bool(uses.assigned) and source.outside_state().python is None
        if not (draws_unseen or keeps_its_place) and (batches := source.first_batches(has_drawn=bool(moved))):
            self.description["evidence"]["first batch of data"] = [checksum([moved, self._orders]), batches]

    @functools.cached_property
    def in_older_formats(self) -> Entries:
        samples = {name: each.sample_of_files for name, each in self._sources.items()}
        files = {f"{name}'s files": sample() for name, sample in samples.items() if sample}
        step = older_formats.numbers_of_step(self._tracked, self._run.runners.read_by_step().values)
        return {**super().in_older_formats, **files, **step, "initial_epoch": self._run.epochs.start}

    def lost_file(self, saved: Path, files: list[dict[str, Any]]) -> str | None:
        return first_lost(files, self.names(Held(self._run)), Shared(saved.parent)) if files else None

    def names(self, held: Held) -> Names:
        """Return the text of which the callbacks make their paths."""
        return Names.of(held.texts, self._spelled)

    def _add_data(self, name: str, source: Source) -> Uses:
        consumed, settings = source.consumed(), Settings(of_data=True)
        self._python += consumed.python
        for root in consumed.python:
            if callable(root) or not hasattr(root, "__getitem__"):
                settings.uses.add(getattr(root, "__name__", name), root)
                continue
            settings.add_object(type(root).__name__, root, _OF_A_DATA_SET)
            if not is_followed(root):  # so all that it holds may count
                held = [key for key in lookups.own_attributes(root) if key not in _HOW_IT_IS_READ]
                settings.uses.add(type(root).__name__, root, held)
        settings.follow()
        own, order = code.describe_data(settings.uses)
        if source.outside_state().python is None:  # so its counters aren't restored, and say only where it is
            counters = tuple(f"{start}{name}`" for name in settings.uses.assigned for start in "`.")
            own = {key: each for key, each in own.items() if not key.endswith(counters)}
        entries = {**consumed.contents, **settings.entries, **own}
        self.description["entries"] |= {f"{name}'s {key}": each for key, each in entries.items()}
        quick = self._sources[name]
        self._orders += [order, quick.order, list(quick.shuffle_seeds)]
        if consumed.computation:
            self.description["evidence"][f"{name} pipeline"] = [libraries(self._run), consumed.computation]
        if quick.shuffle_seeds:
            self.description["evidence"][f"{name}'s shuffle seed"] = [["draws", quick.order], str(quick.shuffle_seeds)]
        return settings.uses

    def _states_of_generators(self) -> dict[str, int | None]:
        own = [each for root in self._python for each in generators_of("data", root).items()]
        return {name: checksum(get_state(each)) for name, each in [*global_generators().items(), *own]}


def in_an_emergency(run: Run) -> Description:
    """Describe a fit that has no directory, and so hasn't looked at its start."""
    return {"entries": {**data_and_arguments(run), "initial_epoch": run.epochs.start}}


def data_and_arguments(run: Run) -> Entries:
    """Return the entries that are quick to find, and that all workers must share."""
    data = {name: source.identity().fingerprint for name, source in run.sources.items()}
    return {"validation data": "none", **data, **run.settings}


def graphs(run: Run) -> dict[str, Any]:
    """Describe what the steps' first traces compute and log, under names that say how they were made."""
    found: dict[str, Any] = {"made by": libraries(run), "steps": {}, "logs": {}}
    for runner, prefix in zip(run.active, ("", "val_"), strict=False):
        if traced := runner.first_trace():
            name, graph, logs = traced
            if graph not in _computations:
                _computations[graph] = _of_trace(run, runner, graph, logs)
            found["steps"][name] = _computations[graph]["effects"]
            found["logs"][name] = {f"{prefix}{key}": each for key, each in _computations[graph]["logs"].items()}
    return found


def libraries(run: Run) -> str:
    """Name all that has a say in a graph, beside the user. Graphs are compared only where these agree."""
    replicas = tf.distribute.get_strategy().num_replicas_in_sync, run.runner.batch_rules.sharing
    versions = f"{__version__} {tf.__version__} {editions.of(run.model).keras.__version__}"
    return f"{versions} {run.runner.device.is_gpu} {replicas}"


def _of_trace(run: Run, runner: Runner, graph: tf.Graph, logs: Mapping[str, tf.Tensor]) -> dict[str, Any]:
    weights = run.runners.tracked().all_weights
    labels = {handle: position for position, weight in enumerate(weights) for handle in handles_of(weight)}
    of_metrics = {handle for metric in runner.metrics() for each in variables_of(metric) for handle in handles_of(each)}
    computation = Computation(graph, labels, of_metrics)
    return {
        "effects": computation.of_effects(),
        "logs": {name: computation.of_output(each) for name, each in logs.items()},
    }


def _wiring(model: Any) -> str:
    """Describe how a functional model's layers and ops are connected, for want of a trace that would show it."""
    with contextlib.suppress(Exception), warnings.catch_warnings():  # a layer of the user's may have no config
        warnings.simplefilter("ignore")
        parts = model.get_config()["layers"]
        numbers = {each["name"]: str(number) for number, each in enumerate(parts)}
        nodes = json.dumps([[each["class_name"], each["inbound_nodes"]] for each in parts], default=str)
        words = [numbers.get(word, word) for word in nodes.split('"')]
        return f"checksum {checksum(words)}"
    return "unknown"


def _of_validation(run: Run, callbacks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Describe when and how much a fit validates as one more callback, which steers if another acts on its logs."""
    is_acted_on = any(
        text.startswith("val_") for each in callbacks if each["role"] == "steers" for text in each["texts"]
    )
    entries = {name: str(value) for name, value in run.validation.items()}
    role = "steers" if is_acted_on else "records"
    return [{"root": "validation #1", "role": role, "entries": entries, "texts": []}] if entries else []
