"""Bounds the XLA programs of the script's own `tf.function(jit_compile=True)`s.

Graphs that are the same share a program. Past the first few programs under one name, a new graph or shape runs on the
plain graph, until it has come often enough to be no passing one.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from safetrain._private import graphs
from safetrain.fingerprints.programs import exact_digest
from safetrain.leaks import cure_log
from safetrain.tracing import shared_programs, xla_copy, xla_guards
from safetrain.tracing.xla_guards import Guards

_FREE_PROGRAMS, _MOST_PROGRAMS = 8, 64
_CALLS_TO_EARN_ONE = 50
_MOST_COUNTED = 4096
_UNCOMPILED = cure_log.Cure("{count:,} calls of a compiled `tf.function` ran without a new XLA program", least=4)
_STATE = "safetrain_compiled"


class _Allowance:
    """The programs that XLA has made for the functions of one name."""

    def __init__(self) -> None:
        self._programs: set[Hashable] = set()
        self._calls: collections.Counter[Hashable] = collections.Counter()

    def admits(self, program: Hashable) -> bool:
        """Count a call, and tell whether it may run under XLA."""
        if program not in self._programs and len(self._programs) >= _FREE_PROGRAMS:
            if len(self._calls) >= _MOST_COUNTED:
                self._calls.clear()
            self._calls[program] += 1
            if self._calls[program] <= _CALLS_TO_EARN_ONE or len(self._programs) >= _MOST_PROGRAMS:
                return False
        self._programs.add(program)
        return True


class _Compiled:
    """The ways to run one compiled trace."""

    def __init__(self, trace: Any) -> None:
        self.digest = exact_digest(trace)
        self.shared: shared_programs.SharedProgram | None = None
        if shared_programs.can_be_shared(trace):
            key = self.digest, graphs.requested_device()
            self.shared = shared_programs.find(key) or shared_programs.keep(key, trace, trace.captured_inputs)
        self.needs_xla = self.shared is None or not xla_guards.can_draw_as_xla_does(trace.graph)
        self.on_the_graph: Any = None
        self.open_inputs = [at for at, each in enumerate(trace.inputs) if _is_open(each)]


class CompiledFunctions:
    """The caller of the script's compiled traces."""

    def __init__(self) -> None:
        self._allowances: dict[str, _Allowance] = collections.defaultdict(_Allowance)

    def call(
        self, trace: Any, arguments: Sequence[tf.Tensor], captured: Sequence[tf.Tensor], plain: Callable[[], Any]
    ) -> Any:
        """Return what `plain()` would, which calls the trace eagerly and outside any tape."""
        state = vars(trace).get(_STATE) or vars(trace).setdefault(_STATE, _Compiled(trace))
        if state.shared is None:
            return plain()
        inputs = [*arguments, *captured]
        program = state.digest, *(tuple(inputs[at].shape) for at in state.open_inputs)
        if not state.needs_xla and not self._allowances[trace.graph.name].admits(program):
            if (outputs := _run_on_the_graph(trace, state, arguments)) is not None:
                cure_log.note(_UNCOMPILED)
                return trace.function_type.pack_output(outputs)
            state.needs_xla = True
        return trace.function_type.pack_output(state.shared(arguments, captured))


def _is_open(placeholder: tf.Tensor) -> bool:
    return placeholder.dtype != tf.resource and not placeholder.shape.is_fully_defined()


def _run_on_the_graph(trace: Any, state: _Compiled, arguments: Sequence[tf.Tensor]) -> Sequence[tf.Tensor] | None:
    """Return the flat outputs; or None, with the variables as they were, if the graph refuses what XLA takes."""
    if any(each.dtype == tf.resource for each in arguments):
        return None
    saved = [(variable, variable.read_value()) for variable in graphs.written_variables(trace)]
    try:
        if state.on_the_graph is None:
            graph, captured = trace.graph, trace.captured_inputs
            copy = tf.function(
                lambda *given: xla_copy.copy_graph(graph, [*given, *captured], Guards.XLA_DRAWS)[0], autograph=False
            )
            specs = [tf.TensorSpec(each.shape, each.dtype) for each in trace.inputs[: len(arguments)]]
            state.on_the_graph = copy.get_concrete_function(*specs)
        return graphs.call_flat(state.on_the_graph, arguments)
    except Exception:
        for variable, value in saved:
            variable.assign(value)
        return None
