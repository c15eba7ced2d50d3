"""Catches Python that a trace would silently freeze: a traced body runs once, not once a step."""

import collections
import contextlib
import pickle
import re
from collections.abc import Callable, Iterator

import tensorflow as tf

from safetrain._private import graphs
from safetrain.errors import TraceError
from safetrain.introspection.generators import get_state
from safetrain.introspection.owners import OwnerScan
from safetrain.introspection.walk import has_random_state
from safetrain.tracing.trace import Trace

_HOLD_IN_A_VARIABLE = "Hold it in a tf.Variable and update it with assign_add"
_DRAW_IN_THE_GRAPH = "Draw with keras.random or a tf.random.Generator"
_CREATE_OUTSIDE = "Create its layers, metrics and variables outside the step"


def trace_twice(name: str, way_out: str, make: Callable[[], Trace], scan: Callable[[], OwnerScan]) -> Trace:
    """Return a trace, having shown that a second run of the body changes nothing and gives the same graph.

    The first run may build layers and set things up, so only the second is judged.
    """

    def frozen(what: str, fix: str) -> TraceError:
        return TraceError(
            f"`{name}` {what}. Its body runs once, to be traced, so that would happen once and not on each step. "
            f"{fix}; or {way_out}."
        )

    untouched = scan()
    with explained(name, way_out):
        first = make()
    before = scan()
    draws = _states(before)
    try:
        second = make()
        if any(map(tf.is_symbolic_tensor, second.function.captured_inputs)):
            raise frozen("keeps a tensor from one call to the next", _HOLD_IN_A_VARIABLE)
    except Exception as error:  # the first run has left its own tensors in the user's variables
        if changed := before.first_difference(untouched):
            raise frozen(f"changes the Python value `{changed}`", _HOLD_IN_A_VARIABLE) from error
        raise
    if changed := scan().first_difference(before):
        if grown := re.fullmatch(r"len\((.*)\)'*", changed):
            raise frozen(f"adds to or removes from `{grown[1]}`", "Return the value instead, or use a Keras metric")
        raise frozen(f"changes the Python value `{changed}`", _HOLD_IN_A_VARIABLE)
    if drawn := [source for source, state in _states(before).items() if state != draws[source]]:
        raise frozen(f"draws random numbers from `{drawn[0]}`", _DRAW_IN_THE_GRAPH)
    if {id(variable) for variable in second.variables} - {id(variable) for variable in first.variables}:
        raise frozen("makes new variables on every call", _CREATE_OUTSIDE)
    if differing := _constants(second.function.graph) - _constants(first.function.graph):
        raise frozen(
            f"uses a Python value that differs from call to call (near `{next(iter(differing))[0]}`), "
            "such as a NumPy or `random` draw, a counter or the time",
            f"{_DRAW_IN_THE_GRAPH}, and hold a count in a tf.Variable",
        )
    return second


@contextlib.contextmanager
def explained(name: str, way_out: str) -> Iterator[None]:
    """Turn the many errors that mean "this needs a tensor's value" into one."""
    try:
        yield
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        if graphs.made_variables_again(error):
            raise TraceError(f"`{name}` makes new variables on every call. {_CREATE_OUTSIDE}; or {way_out}.") from error
        if not graphs.wanted_a_value(error):
            raise
        raise TraceError(
            f"`{name}` needs a tensor's value while it is traced, as .numpy(), float(), a format string or a NumPy "
            f"function does. A traced tensor has no value yet. Use TensorFlow ops and tf.print, and return what you "
            f"want to look at; or {way_out}.\n\n{error}"
        ) from error


def _states(scan: OwnerScan) -> dict[str, bytes]:
    return {name: pickle.dumps(get_state(each)) for name, each in scan.generators.items() if has_random_state(each)}


def _constants(graph: tf.Graph) -> collections.Counter[tuple[str, str, int]]:
    """Count a graph's ops with their numbers. Text is left out, as it holds generated names."""
    found: collections.Counter[tuple[str, str, int]] = collections.Counter()
    for op in graphs.all_ops(graph, graphs.is_control_flow):
        attributes = op.node_def.attr
        if op.type == "Const":
            value = (
                b"" if op.outputs[0].dtype == tf.string else attributes["value"].SerializeToString(deterministic=True)
            )
            found[re.sub(r"_\d+", "", op.name), op.type, hash(value)] += 1
    return found
