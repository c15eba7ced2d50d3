"""Decides whether a trace can stand for an eager call, in three steps of which the program notices none.

One eager call is observed: its Python must do nothing but run ops. The call is then traced, and the graph must hold no
op with a life of its own. Last, a model's trace and its eager call run on the same values, and must agree.
"""

import contextlib
import pickle
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from safetrain._private import editions, functions, graphs, models
from safetrain._private.editions import kinds
from safetrain._private.intercepts import intercepted, wrapped
from safetrain.eager import draws, gradients
from safetrain.eager.forms import Parts, Unsupported
from safetrain.eager.traced_calls import Call, TracedCall
from safetrain.introspection.bytecode import names_in
from safetrain.introspection.watcher import Watcher

_TOLERANCES = {tf.float16: 1e-2, tf.bfloat16: 5e-2}
_TOLERANCE = 1e-4
# The stateful ops that do in a graph just what they do eagerly, by the beginnings of their names.
_TAME = (
    *("ReadVariable", "Assign", "Resource", "VariableShape", "RngReadAndSkip", "LookupTableFind", "LookupTableSize"),
    *("Assert", "CheckNumerics", "If", "Case", "While", "StatefulPartitionedCall", "CudnnRNN"),
)


class Proven(NamedTuple):
    """A trace that stands for an eager call while its watcher sees no change."""

    traced: TracedCall
    watcher: Watcher


class _Eager(NamedTuple):
    """The result of an eager call, as a watcher takes it."""

    result: Any = None
    graph: None = None


def run_and_prove(call: Call) -> tuple[Any, Proven | str]:
    """Run a call eagerly. Return its result, with a trace for such calls; or why there is none, as words after "it"."""
    roots = {"model" if isinstance(call.owner, kinds.Layer) else "optimizer": call.owner}
    constraints = (getattr(variable, "constraint", None) for variable in call.parts.variables)
    roots |= {f"constraint {number}": each for number, each in enumerate(filter(None, constraints))}
    watcher, log = Watcher(strict=True), draws.DrawLog()
    effects: list[str] = []
    watcher.observe(roots, _Eager)  # so that the call's own changes show
    with log.recording(), _noting_effects(call.owner, effects.append):
        result = watcher.observe(roots, lambda: _Eager(call.eagerly())).result
    effects += ["draws under a seed of its own"] * log.has_own_seed
    if reason := watcher.effect or next(iter(effects), None):
        return result, reason
    try:
        traced = watcher.observe(roots, lambda: TracedCall(call, log.draws, result))
        reason = watcher.effect or _untamed(traced) or _unseen_shape(traced, watcher) or _disagreement(call, traced)
    except Unsupported as what:
        reason = f"has {what}"
    except Exception as error:
        reason = (
            "needs its tensors' values" if graphs.wanted_a_value(error) else f"raises {type(error).__name__} in a trace"
        )
    return result, reason or Proven(traced, watcher)


@contextlib.contextmanager
def _noting_effects(owner: Any, note: Callable[[str], None]) -> Iterator[None]:
    """Note what an eager call does in a library, where no reading of the user's code would show it."""
    thread, before = threading.get_ident(), _generator_states()
    own_layers = set(map(id, models.all_layers(owner))) if isinstance(owner, kinds.Layer) else set()

    def noting(effect: str, is_one: Callable[..., bool] = lambda *_, **__: True) -> Callable[..., Any]:
        def handler(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and is_one(*args, **kwargs):
                note(effect)
            return original(*args, **kwargs)

        return handler

    to_another = noting("adds a loss to another model's layer", lambda layer, *_, **__: id(layer) not in own_layers)
    with (
        intercepted("a variable is made", noting("makes variables")),
        intercepted("the runtime calls a function", noting("calls a `tf.function`")),
        wrapped(editions.of(owner).keras.layers.Layer, "add_loss", to_another),
    ):
        yield
    if _generator_states() != before:
        note("draws from Python's or NumPy's generator")


def _generator_states() -> tuple[Any, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def _untamed(traced: TracedCall) -> str | None:
    """Return what in a graph would behave otherwise than in eager mode."""
    ops = list(graphs.all_ops(traced.graph))
    types = {op.type for op in ops}
    wild = [
        op for op in ops if op.op_def.is_stateful and (not op.type.startswith(_TAME) or graphs.draws_statefully(op))
    ]
    if wild or "PyFuncStateless" in types:
        return f"runs the op {wild[0].type if wild else 'PyFunc'}"
    if not graphs.has_only_own_gradients(traced.graph):
        return "has a custom gradient"
    if functions.has_late_captures(traced.trace) or not all(map(_is_plain, traced.variables)):
        return "uses a strategy's variables, or a summary's step"
    # In a graph, Keras looks behind such an op for the logits.
    has_a_loss = any("CrossEntropy" in op.type or "logistic_loss" in op.name for op in ops)
    return "takes a cross-entropy of probabilities" if has_a_loss and types & {"Softmax", "Sigmoid"} else None


def _unseen_shape(traced: TracedCall, watcher: Watcher) -> str | None:
    """Return an op whose shape only an eager call knows, if the user's Python may branch on it."""
    if not any({"shape", "get_shape"}.intersection(names_in(code)) for code in watcher.codes):
        return None
    for op in traced.graph.get_operations():
        first = op.outputs[0] if op.outputs and "While" not in op.type and "TensorList" not in op.type else None
        is_open = first is not None and not first.shape.is_fully_defined()
        if is_open and all(each.shape.is_fully_defined() for each in op.inputs):
            return f"may look at a shape that depends on values, after the op {op.type}"
    return None


def _is_plain(variable: tf.Variable) -> bool:
    return not isinstance(variable, tf.distribute.DistributedValues)


def _disagreement(call: Call, traced: TracedCall) -> str | None:
    """Run a model's call both ways, and leave all as it was. An optimizer's state would be too large to keep twice."""
    if not isinstance(call.owner, kinds.Layer):
        return None
    drawn = [draw.make(is_seeded=False) for draw in traced.draws]

    def eagerly() -> Any:
        with draws.replaced(traced.draws, drawn):
            return call.eagerly()

    def outcome(run: Callable[[], Any]) -> tuple[Any, list[tf.Tensor]]:
        parts, losses, before = Parts(), traced.losses(), gradients.values_of(traced.written)
        try:
            form = parts.form_of([run(), traced.losses(), [value for _, value in gradients.values_of(traced.written)]])
        finally:
            gradients.put_back(before)
            traced.set_losses(losses)
        return form, parts.tensors

    (form, expected), (traced_form, found) = outcome(eagerly), outcome(lambda: traced.run_plainly(call, drawn))
    return None if form == traced_form and all(map(_agree, expected, found)) else "gives other numbers as a trace"


def _agree(expected: tf.Tensor, found: tf.Tensor) -> bool:
    ours, theirs = np.asarray(found), np.asarray(expected)
    if not expected.dtype.is_floating:
        return bool(np.array_equal(ours, theirs))
    ours, theirs = ours.astype("float64"), theirs.astype("float64")
    allowed = _TOLERANCES.get(expected.dtype, _TOLERANCE) * np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    return bool(np.allclose(ours, theirs, rtol=0, atol=allowed, equal_nan=True))
