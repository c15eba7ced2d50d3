"""Puts a traced call on the tapes so that they give the gradients of eager mode.

A `tf.function` wouldn't: it gives zeros, not None, for the weights behind an unused output, and it differentiates
inputs that nobody watches. Here each output is an op of its own, which only notes its gradient. Behind them all, one
op runs the gradient function for just those outputs.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from safetrain._private import graphs, tapes

Positions = tuple[int, ...]
Values = Sequence[tuple[tf.Variable, tf.Tensor]]


class _Backward:
    """The gradient function from some of a trace's outputs to some of its inputs."""

    def __init__(self, graph: Any, outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor]) -> None:
        self._function = tapes.gradient_function(graph, outputs, inputs)
        self._exact = tapes.ExactFunction(self._function.graph, self._function.graph.outputs)
        self.captured: list[tf.Tensor] = self._function.graph.external_captures

    def __call__(self, upstream: Sequence[tf.Tensor], captured: Sequence[tf.Tensor]) -> list[Any]:
        if graphs.is_taping() or not tf.executing_eagerly():
            return list(tapes.call_with(self._function, upstream, captured))
        return list(self._function.function_type.pack_output(self._exact([*upstream, *captured])))


class TapedTrace:
    """A trace for tapes that watch the inputs at some positions. It also returns what its gradient needs."""

    def __init__(self, trace: Any, outputs: Sequence[tf.Tensor], watched: Positions) -> None:
        self._trace, self._outputs, self._watched = trace, outputs, watched
        self._differentiable = tuple(at for at, each in enumerate(outputs) if _is_differentiable(each))
        self._backwards: dict[Positions, _Backward] = {}
        self._any_gradient = tf.zeros(())
        graph = trace.graph
        needed = self._backward(self._differentiable).captured if self._differentiable else []
        known = set(map(id, [*graph.inputs, *outputs]))
        saved = [each for each in needed if tf.is_symbolic_tensor(each) and id(each) not in known]
        with graph.as_default():
            results = [*outputs, *saved, tf.constant(0.0)]
        self._forward = tapes.ExactFunction(graph, results)
        self._positions = {id(each): position for position, each in enumerate([*graph.inputs, *results])}

    def __call__(self, inputs: Sequence[tf.Tensor], before: Values, *, is_nested: bool) -> list[tf.Tensor]:
        """Return the outputs, and record them.

        Args:
            before: The values of the variables that the trace writes; or if `is_nested`, of all that it uses.
            is_nested: Whether another tape may record the gradient.
        """
        results = self._forward(inputs)
        values, joint, upstream = [*inputs, *results[:-1]], results[-1], {}

        def of_output(position: int) -> Callable[[Any], list[Any]]:
            def note(gradient: Any) -> list[Any]:
                upstream[position] = tf.convert_to_tensor(gradient)
                return [self._any_gradient if len(upstream) == 1 else None]

            return note

        def of_all(_: tf.Tensor) -> list[Any]:
            given = dict(sorted(upstream.items()))
            upstream.clear()
            backward = self._backward(tuple(given))
            captured = [self._value_of(each, values) for each in backward.captured]
            if (is_nested and graphs.is_taping()) or any(each is None for each in captured):
                return self._through_tensorflow(inputs, before, given)
            return backward(list(given.values()), captured)

        tapes.record_op([joint], [inputs[position] for position in self._watched], of_all)
        for position in self._differentiable:
            tapes.record_op([results[position]], [joint], of_output(position))
        return results[: len(self._outputs)]

    def _backward(self, used: Positions) -> _Backward:
        if used not in self._backwards:
            graph = self._trace.graph
            with tapes.paused(), tapes.eager_mode():
                ends = [self._outputs[at] for at in used], [graph.inputs[at] for at in self._watched]
                self._backwards[used] = _Backward(graph, *ends)
        return self._backwards[used]

    def _value_of(self, captured: tf.Tensor, values: Sequence[tf.Tensor]) -> tf.Tensor | None:
        if not tf.is_symbolic_tensor(captured):
            return captured
        return values[self._positions[id(captured)]] if id(captured) in self._positions else None

    def _through_tensorflow(self, inputs: Sequence[tf.Tensor], before: Values, given: dict[int, Any]) -> list[Any]:
        """Run the call again as it was, as a `tf.function`, whose gradient can be differentiated in turn."""
        sources = [inputs[position] for position in self._watched]
        with tapes.eager_mode(), rewound(before), tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = tapes.call_with(self._trace, inputs, [])
        return list(tape.gradient([outputs[position] for position in given], sources, list(given.values())))


def values_of(variables: Sequence[tf.Variable]) -> Values:
    """Return the present values, which share the variables' memory until those change."""
    with tapes.paused() if variables and graphs.is_taping() else contextlib.nullcontext():
        return [(variable, variable.value()) for variable in variables]


def put_back(values: Values) -> None:
    with tapes.paused():
        for variable, value in values:
            variable.assign(value, read_value=False)


@contextlib.contextmanager
def rewound(values: Values) -> Iterator[None]:
    """Give variables these values for the length of the block."""
    present = values_of([variable for variable, _ in values])
    put_back(values)
    try:
        yield
    finally:
        put_back(present)


def _is_differentiable(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)
