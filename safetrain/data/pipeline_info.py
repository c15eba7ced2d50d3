"""What a `tf.data` pipeline consists of, as far as that bears on finding a place in it again."""

import collections
import functools
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain._private import datasets, graphs
from safetrain.fingerprints.computation import Computation, Fingerprint, combined, of_tensors
from safetrain.fingerprints.values import checksum, digest, sample_rows, unordered_digest
from safetrain.introspection.libraries import is_followed

_MOST_SORTED = 1 << 22
_SHUFFLES = ("Shuffle", "Random", "GlobalShuffle")
# These open their input once in each pass, so a shuffle beneath them can be moved on with nothing read.
_OPEN_AT_ONCE = frozenset(
    "AssertCardinality Batch Filter FlatMap Interleave Map Options PaddedBatch ParallelBatch ParallelInterleave "  # noqa: SIM905
    "ParallelMap Prefetch Shard Shuffle Skip Take Unbatch Zip".split()
)
_ONLY_TUNING = ("Prefetch", "Cache", "Options", "Snapshot", "AssertCardinality")
_LEAST_UNKNOWN_ELEMENT = 4096
_ELEMENT_OVERHEAD = 200
_PREFETCHED_BATCHES = 16
_LARGE_FILES, _RECORDS_MEASURED = 64 << 20, 16


class PipelineInfo:
    """The stages of one pipeline, and the state that they keep. Nothing here moves that state."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset = dataset
        self.stages = list(_all_stages(dataset))
        self.shuffles = [stage for stage in self.stages if datasets.kind(stage) in _SHUFFLES]
        self.reshuffles = list(filter(datasets.reshuffles, self.shuffles))
        """The shuffles that count their passes, whoever reads them."""

    @functools.cached_property
    def variables(self) -> list[tf.Variable]:
        """The variables that its functions use."""
        used = [
            each for stage in self.stages for f in datasets.functions(stage) for each in graphs.captured_variables(f)
        ]
        return list({id(variable): variable for variable in used}.values())

    @functools.cached_property
    def written(self) -> list[tf.Variable]:
        """The variables that its functions assign to, such as the seed of an augmentation layer."""
        return list({id(variable): variable for stage in self.stages for variable in _written(stage)}.values())

    @functools.cached_property
    def shuffles_lazily(self) -> bool:
        """Whether a shuffle draws its seed only when it is reached, so that a pass must be read to be replayed."""
        return _shuffles_lazily(self._dataset, beneath_lazy=False)

    @property
    def reshuffled_on_opening(self) -> list[tf.data.Dataset]:
        """The `reshuffles` that count a pass even if nothing of it is read."""
        reached = [self._dataset]
        for stage in reached:  # which grows as the loop goes
            if datasets.kind(stage) in _OPEN_AT_ONCE and datasets.kind(stage) not in _SHUFFLES:
                reached += datasets.inputs(stage)
        return list(filter(datasets.reshuffles, reached))

    @property
    def starts_in_python(self) -> bool:
        """Whether a generator makes its elements."""
        return any(op.type == "GeneratorDataset" for stage in self.stages for op in _mapped_ops(stage))

    @functools.cached_property
    def bytes_shuffled_from_files(self) -> int:
        """The least that its shuffles hold of files that they read directly. Nothing can stop such a reading."""
        return sum(_bytes_from_files(stage) for stage in self.shuffles if datasets.kind(stage) == "Shuffle")

    def origin(self, *, ordered: bool) -> str:
        """Return a checksum of what the pipeline starts from, not of what it yields, which a shuffle changes."""
        return digest(part for stage in self.stages for part in _origin(stage, ordered=ordered))

    def checksums(self) -> dict[str, str]:
        """Return checksums of all that it starts from. Rows may be in any order, as long as they stay together."""
        found: dict[str, str] = {}
        slices: dict[int, list[np.ndarray]] = collections.defaultdict(list)
        whole: list[np.ndarray] = []
        for stage in self.stages:
            if loader := getattr(stage, "safetrain_loader", None):
                found |= {name + "'" * len(found): each for name, each in loader.table.checksums().items()}
            for array in map(np.asarray, datasets.given_tensors(stage)):
                if datasets.kind(stage) == "TensorSlice" and len(array):
                    slices[len(array)].append(array)
                else:
                    whole.append(array[None])
        tables = [*slices.values(), *([each] for each in whole)]
        return found | {"rows": f"checksum {checksum([unordered_digest(each) for each in tables])}"}

    def computation(self) -> Fingerprint:
        """Describe the stages, their settings, what their functions compute, and the variables that those read."""
        parts: list[Fingerprint | str] = []
        for stage in self.stages:
            if (kind := datasets.kind(stage)) not in _ONLY_TUNING:
                size = (datasets.buffer_size(stage), datasets.reshuffles(stage)) if kind == "Shuffle" else ""
                parts.append(f"{kind.removeprefix('Parallel')} {size} {checksum(datasets.settings(stage))}")
                parts += [Computation(function.graph).of_all() for function in datasets.functions(stage)]
        written = set(map(id, self.written))
        return combined([*parts, of_tensors([each.numpy() for each in self.variables if id(each) not in written])])

    def python_functions(self) -> list[Any]:
        """Return the user's functions and generators that it calls as Python."""
        traced = (function.graph for stage in self.stages for function in datasets.functions(stage))
        return list(
            {id(each): each for graph in traced for each in graphs.python_functions(graph, is_followed)}.values()
        )

    def begins_alike(self) -> bool:
        """Tell whether its first batches are the same in each run, as far as TensorFlow has a say in that."""
        is_unseeded = any(not any(datasets.seeds(each)) for each in self.shuffles)
        draws = any(
            graphs.draws_statefully(op) or _is_shuffle(op) for stage in self.stages for op in _mapped_ops(stage)
        )
        return not (is_unseeded or draws or self.variables or any(map(datasets.is_unordered, self.stages)))

    def texts(self) -> list[bytes]:
        """Return all text that it starts from, some of which may name files."""
        tensors = [
            tensor for stage in self.stages for tensor in datasets.sources_of(stage) if tensor.dtype == tf.string
        ]
        return [text for tensor in tensors for text in np.asarray(tensor, object).reshape(-1)]

    def constant_texts(self) -> list[bytes]:
        """Return the text in its functions, such as a folder that they put before each name."""
        ops = (op for stage in self.stages for op in _mapped_ops(stage) if op.type == "Const")
        strings = (op.outputs[0] for op in ops if op.outputs[0].dtype == tf.string)
        return [text for each in strings for text in np.asarray(tf.get_static_value(each), object).reshape(-1)]

    def state_bytes(self, batch_bytes: int, rows: int) -> float:
        """Estimate the size of an iterator's state; infinite if that state would not be the whole story."""
        total = float(_PREFETCHED_BATCHES * batch_bytes)
        for stage in self.stages:
            kind = datasets.kind(stage)
            if (self.shuffles and any(map(_is_shuffle, _mapped_ops(stage)))) or datasets.keeps_files(stage):
                return math.inf
            if kind in ("Shuffle", "Cache"):
                known = [size for size in (int(stage.cardinality()), datasets.buffer_size(stage)) if size >= 0]
                unknown = max(_LEAST_UNKNOWN_ELEMENT, batch_bytes // rows)
                total += min(known, default=math.inf) * _element_bytes(stage.element_spec, unknown)
        return total

    @functools.cached_property
    def why_inexact(self) -> str | None:
        """Why a replay wouldn't give the same batches, and the fix."""
        for stage in self.stages:
            if datasets.kind(stage) in _SHUFFLES and not any(datasets.seeds(stage)):
                return "its data set shuffles without a seed. Pass one to shuffle(), or use keras.utils.set_random_seed"
            if datasets.is_unordered(stage):
                return "its data set has deterministic=False. Remove that"
            for op in _mapped_ops(stage):
                if graphs.draws_statefully(op) or op.type in ("PyFunc", "EagerPyFunc"):
                    return (
                        f"its data set has the stateful op {op.type}. Use tf.random.stateless_* ops, "
                        "Keras preprocessing layers, or arrays"
                    )
        return self._why_racing()

    def _why_racing(self) -> str | None:
        writers = [stage for stage in self.stages if _written(stage)]
        if not datasets.is_serial() and any(map(datasets.is_parallel, writers)):
            return (
                f"parallel calls in its data set race to draw from `{self.written[0].name}`. Drop `num_parallel_calls` "
                "from the map that augments, or put those layers in the model"
            )
        if sum(len(_written(stage)) for stage in writers) > len(self.written):
            return "two stages of its data set draw from one variable. Give each its own layer or generator"
        return None


def _all_stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    for stage in datasets.stages(dataset):
        yield stage
        if (names := datasets.file_names(stage)) is not None:
            yield from _all_stages(names)


def _mapped_ops(stage: tf.data.Dataset) -> Iterator[tf.Operation]:
    return (op for function in datasets.functions(stage) for op in graphs.all_ops(function.graph))


def _written(stage: tf.data.Dataset) -> list[tf.Variable]:
    return [variable for function in datasets.functions(stage) for variable in graphs.written_variables(function)]


def _is_shuffle(op: tf.Operation) -> bool:
    return op.type.startswith(("Shuffle", "RandomData"))


def _shuffles_lazily(dataset: tf.data.Dataset, beneath_lazy: bool) -> bool:
    kind = datasets.kind(dataset)
    if (kind in _SHUFFLES and beneath_lazy) or any(map(_is_shuffle, _mapped_ops(dataset))):
        return True
    names = datasets.file_names(dataset)
    sources = datasets.inputs(dataset) if names is None else [names]
    return any(
        _shuffles_lazily(source, beneath_lazy or (kind not in _OPEN_AT_ONCE and names is None)) for source in sources
    )


def _bytes_from_files(shuffle: tf.data.Dataset) -> int:
    [reader] = datasets.inputs(shuffle)
    if datasets.file_names(reader) is None or (info := PipelineInfo(reader)).shuffles or info.written:
        return 0
    if (size := sum(os.path.getsize(path) for path in info.texts() if os.path.isfile(path))) < _LARGE_FILES:
        return 0
    shortest = min((len(record.numpy()) for record in reader.take(_RECORDS_MEASURED)), default=0)
    return min(size, shortest * datasets.buffer_size(shuffle) if datasets.buffer_size(shuffle) >= 0 else size)


def _element_bytes(element_spec: Any, unknown: int) -> int:
    def size(spec: Any) -> int:
        is_known = isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined() and spec.dtype != tf.string
        return _ELEMENT_OVERHEAD + (spec.shape.num_elements() * spec.dtype.size if is_known else unknown)

    return sum(map(size, tf.nest.flatten(element_spec)))


def _origin(stage: tf.data.Dataset, *, ordered: bool) -> Iterator[np.ndarray]:
    """Yield samples of the tensors that a stage starts from.

    Unless `ordered`, lists are sorted: Keras's loaders shuffle files, labels and indices by a seed of their own.
    """
    if loader := getattr(stage, "safetrain_loader", None):
        yield np.array(loader.table.fingerprint())
    tensors = datasets.defining_tensors(stage)
    if datasets.kind(stage) == "Filter":  # as when folds are cut out of one data set
        graph = datasets.functions(stage)[0].graph
        tensors += [tf.get_static_value(op.outputs[0]) for op in graph.get_operations() if op.type == "Const"]
        tensors += [outer for outer, _ in graph.captures if outer.dtype.is_integer or outer.dtype.is_floating]
    for tensor in tensors:
        array = np.atleast_1d(np.asarray(tensor))
        if array.ndim == 1 and len(array) <= _MOST_SORTED and not ordered:
            array = np.sort(array)
        sample = array[sample_rows(range(len(array)), 1024 if array.dtype.hasobject else array[:1].nbytes)]
        # A job's files may be in another folder when it is started again.
        yield np.vectorize(os.path.basename, [object])(sample) if array.dtype.hasobject else sample
