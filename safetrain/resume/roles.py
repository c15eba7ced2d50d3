"""What each callback may do to a run, and so what a change to it means.

The state of all callbacks is saved alike. But adding a logger, or editing one, mustn't cost a run its checkpoint. So a
callback counts as a part of the computation unless its code shows that it has no means of changing the training.
"""

import collections
import functools
import inspect
import itertools
from collections.abc import Collection, Iterator, Sequence
from types import CodeType
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from safetrain._private.editions import kinds
from safetrain.introspection import lookups
from safetrain.introspection.bytecode import instructions, with_inner_code
from safetrain.introspection.libraries import is_followed, package_of
from safetrain.introspection.uses import Uses
from safetrain.introspection.walk import KERAS_OWNERS, VARIABLES
from safetrain.resume import code
from safetrain.resume.entries import Entries
from safetrain.resume.settings import Settings
from safetrain.resume.texts import TEXT, Texts

Role = Literal["reports", "records", "steers"]
"""It leaves nothing that the script could use; it keeps logs or files; or it may change the training."""

HOOKS = tuple(name for name in dir(keras.callbacks.Callback) if name.startswith("on_"))

_ORDER: tuple[Role, ...] = ("reports", "records", "steers")
_ONLY_REPORT = kinds.callback(
    "History", "ProgbarLogger", "TensorBoard", "RemoteMonitor", "TerminateOnNaN", "LambdaCallback"
)
_ONLY_RECORD = kinds.callback("ModelCheckpoint", "OrbaxCheckpoint", "CSVLogger")
_TRACKERS = ("safetrain", "tqdm", "mlflow", "wandb", "neptune", "comet_ml", "clearml", "aim", "dvclive", "optuna")
# Any other method of a model, an optimizer or a variable may change it.
_LOOK_ONLY = frozenset(
    """
    call predict predict_on_batch evaluate test_on_batch get_weights get_layer get_config get_metrics_result summary
    count_params save save_weights export to_json numpy read_value value result reset_state reset_states update_state
    get_shape ref keys items values
    """.split()  # noqa: SIM905
)
_WRITES = frozenset(
    """
    setattr __setattr__ set_value batch_set_value exec eval restore set_seed seed set_random_seed minimize
    """.split()  # noqa: SIM905
)
_KEEPS = frozenset(
    """
    pop popleft clear remove sort shuffle fill
    add append appendleft extend insert update setdefault put write writelines writerow write_text write_bytes open dump
    save savez savez_compressed savetxt save_weights save_model savefig export to_csv to_json copy copyfile move report
    """.split()  # noqa: SIM905
)
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_OF_THE_MODEL = (*KERAS_OWNERS, *VARIABLES, tf.Module, tf.train.Checkpoint, tf.train.CheckpointManager)
_MUTABLE = (dict, list, set, collections.deque, np.ndarray)


class _Described:
    """One callback, with all that its hooks may run and read."""

    def __init__(self, callback: Any, model: Any, tracked: Collection[int]) -> None:
        self._describe = functools.partial(_describe, callback, model, tracked)
        self.entries, settings = self._describe(with_exits=False)
        uses = self.uses = settings.uses
        self.names = Texts(uses)
        self.written_to = settings.paths | self.names.written_to()
        self.texts = {*uses.texts, *(each for each in self.entries.values() if isinstance(each, str))}
        ops = [op for _, each in uses.functions for part in with_inner_code(each) for op in instructions(part)]
        self.keeps = bool(uses.assigned or uses.names & _KEEPS) or any(op.name in _ITEM_STORES for op in ops)
        reached = [value for _, value in uses.reached.values()]
        has_the_model = any(isinstance(each, _OF_THE_MODEL) for each in reached)
        has_the_model |= "model" in uses.names
        roles: list[Role] = [_of_library(each) for each in [callback, *reached] if isinstance(each, kinds.Callback)]
        if has_the_model and _may_write(uses):
            roles.append("steers")
        if self.keeps and (has_the_model or _reads_the_logs(uses)):
            roles.append("records")
        self.role = max(roles, key=_ORDER.index, default="steers")

    def to_compare(self, written: Collection[str]) -> Entries:
        """Return its entries, given the paths that any callback writes to.

        One that only reports has no part in a result, so it is known by all that it does.
        """
        if self.role != "reports":
            return self.entries | self.names.computed_with() | self.names.files_read(written)
        entries = self._describe(with_exits=True)[0] if self.keeps else self.entries
        return {name: each for name, each in entries.items() if not name.startswith(TEXT)}

    def reaches(self, other: Uses) -> bool:
        """Tell whether it may change something that other code reads."""
        if not self.keeps:
            return False
        shared = [value for key, (_, value) in self.uses.reached.items() if key in other.reached]
        assigned = self.uses.assigned
        shares_an_attribute = bool(assigned & other.names) and any(map(_is_an_object, shared))
        shares_a_name = not assigned.isdisjoint(name for name, _ in other.values)
        return shares_an_attribute or shares_a_name or any(isinstance(each, _MUTABLE) for each in shared)

    def feeds(self, other: "_Described") -> bool:
        """Tell whether it may add a log that another callback monitors."""
        return _writes_the_logs(self.uses) and any(
            name.isidentifier() and name not in ("None", "True", "False") for name in self.texts & other.texts
        )


class Callbacks(NamedTuple):
    """A fit's callbacks, described."""

    stored: list[dict[str, Any]]
    """Each of them, for a checkpoint."""
    spelled: set[str]
    """All text that their code spells out, or takes for a path."""
    steering: set[CodeType]
    """The user's code in those that steer."""
    imports: set[str]
    """The modules that this code imports as it runs."""


def describe(callbacks: Sequence[Any], model: Any, readers: Sequence[Uses], tracked: Collection[int]) -> Callbacks:
    """Describe the callbacks.

    Args:
        readers: What the step's and the data's own code reads.
    """
    described = [_Described(callback, model, tracked) for callback in callbacks]
    steering = [each for each in described if each.role == "steers"]
    for each in described:
        if any(map(each.reaches, readers)):
            steering.append(each)
    for steerer in steering:  # which grows as the loop goes
        steerer.role = "steers"
        steering += [
            each for each in described if each not in steering and (each.reaches(steerer.uses) or each.feeds(steerer))
        ]
    written = {path for each in described for path in each.written_to}
    stored = [
        {
            "root": root,
            "role": each.role,
            "entries": each.to_compare(written),
            "texts": sorted(text for text in each.texts if text.isidentifier() and each.role == "steers"),
            "stops early": isinstance(callback, kinds.callback("EarlyStopping")),
        }
        for root, each, callback in zip(root_names(callbacks), described, callbacks, strict=True)
    ]
    return Callbacks(
        stored,
        {text for each in described for text in (*each.uses.texts, *each.names.all())},
        {function for each in steering for _, function in each.uses.functions},
        {used.root for each in steering for used in each.uses.expressions if used.scope == "module"},
    )


def root_names(callbacks: Sequence[Any]) -> list[str]:
    """Name each callback by its class and its number among those of that class."""
    labels = [type(each).__name__ for each in callbacks]
    return [f"{label} #{labels[: at + 1].count(label)}" for at, label in enumerate(labels)]


def _describe(callback: Any, model: Any, tracked: Collection[int], *, with_exits: bool) -> tuple[Entries, Settings]:
    settings = Settings(model, with_exits=with_exits)
    settings.add_object(type(callback).__name__, callback, HOOKS)
    settings.follow()
    return {**settings.entries, **code.describe(settings.uses, tracked)}, settings


def _of_library(callback: Any) -> Role:
    """Return the role of the part of a callback that isn't the user's code."""
    kind = next(kind for kind in type(callback).__mro__ if not is_followed(kind))
    if kind.__name__ == "Callback" or issubclass(kind, _ONLY_REPORT) or package_of(kind) in _TRACKERS:
        return "reports"
    return "records" if issubclass(kind, _ONLY_RECORD) or package_of(kind) == "keras_tuner" else "steers"


def _may_write(uses: Uses) -> bool:
    """Tell whether code that has a model, an optimizer or a variable may change it."""
    if not uses.names.isdisjoint(_WRITES | _methods_that_may_write()):
        return True
    for _, function in uses.functions:
        for part in with_inner_code(function):
            ops = list(instructions(part))
            own = function.co_varnames[:1] == ("self",)
            for before, op in itertools.pairwise(ops):
                is_own = own and (
                    before.argument == "self"
                    or (before.name.startswith(("SWAP", "ROT")) and op.argument in _updated(ops))
                )
                if op.name == "STORE_ATTR" and not is_own:
                    return True
    return False


def _updated(ops: Sequence[Any]) -> set[str]:
    """Return the attributes in `self.name += ...`."""
    triples = zip(ops, ops[1:], ops[2:], strict=False)
    return {third.argument for first, second, third in triples if first.argument == "self" and second.name == "COPY"}


@functools.cache
def _methods_that_may_write() -> frozenset[str]:
    owners = (keras.Model, keras.Optimizer, keras.Variable, tf.Variable, layers.TextVectorization, layers.Dense)
    methods = {name for kind in owners for name in dir(kind) if callable(lookups.class_attribute(kind, name))}
    return frozenset(name for name in methods - _LOOK_ONLY if not name.startswith("__"))


def _is_an_object(value: Any) -> bool:
    return not (callable(value) and not isinstance(value, kinds.Layer)) and bool(lookups.own_attributes(value))


def _logs(uses: Uses) -> Iterator[Any]:
    """Yield the expressions that begin at a hook's logs: its last argument."""
    names = {"logs"}
    for name, function in uses.functions:
        if name.rpartition(".")[2] in HOOKS:
            count = function.co_argcount + bool(function.co_flags & inspect.CO_VARARGS)
            names.update(function.co_varnames[count - 1 : count])
    return (each for each in uses.expressions if each.scope == "local" and each.root in names)


def _reads_the_logs(uses: Uses) -> bool:
    return any(_logs(uses))


def _writes_the_logs(uses: Uses) -> bool:
    return any(
        (each.use == "unread" and not each.links)
        or any(link.key in ("update", "setdefault") for link in each.links[:1])
        for each in _logs(uses)
    )
