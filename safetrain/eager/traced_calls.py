"""One trace of a model's or an optimizer's call, and all that makes running it look like the eager call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from safetrain._private import editions, functions, graphs, models, tapes
from safetrain._private.editions import kinds
from safetrain.eager import draws, gradients
from safetrain.eager.draws import Draw
from safetrain.eager.forms import Form, Parts, Unsupported, assemble
from safetrain.eager.gradients import Positions, TapedTrace


class Call(NamedTuple):
    """One call of a model or an optimizer, with its arguments taken apart."""

    owner: Any
    method: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    form: Form
    parts: Parts

    def eagerly(self) -> Any:
        return self.method(self.owner, *self.args, **self.kwargs)


class StaysEager(Exception):
    """The sign that one call can't use its trace. It says why, as words that follow "it"."""


class GradientsSeen:
    """What the script has done with its tapes so far. Calls that might be treated so again stay eager."""

    of_a_gradient = False
    a_jacobian = False


class TracedCall:
    """The trace of the calls of one form.

    Args:
        drawn: The random ops that the eager call ran.
        eager_result: What the eager call returned. An optimizer's is its counter, which always shows the present count.
    """

    def __init__(self, call: Call, drawn: Sequence[Draw], eager_result: Any) -> None:
        self._edition, self.draws = editions.of(call.owner), drawn
        self._is_a_model = isinstance(call.owner, kinds.Layer)
        self._layers = models.all_layers(call.owner) if self._is_a_model else []
        self._counter = None if self._is_a_model else eager_result
        self._taped: dict[Positions, TapedTrace | None] = {}
        specs = [tf.TensorSpec(each.shape, each.dtype) for each in (*call.parts.tensors, *drawn)]
        losses = self.losses()
        try:
            self.trace = functions.trace_apart(functools.partial(self._body, call), specs)
        finally:
            self.set_losses(losses)
        self._captured = self.trace.captured_inputs
        self._outputs = list(self.graph.outputs)
        self._plain = tapes.ExactFunction(self.graph, self._outputs)
        self.variables = graphs.captured_variables(self.trace)
        self.written = graphs.written_variables(self.trace) if self._is_a_model else []

    @property
    def graph(self) -> Any:
        return self.trace.graph

    def __call__(self, call: Call) -> Any:
        """Return what the eager call would, or raise what it would.

        Raises:
            StaysEager: Before anything has run, if the tapes around the call need its single ops.
        """
        tapes.note_accesses(self.variables)
        given = [_as_tensor(each) for each in call.parts.tensors]
        run: Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]] = self._plain
        taped, is_nested = None, False
        if self._outputs and graphs.is_taping():
            sources = [*given, *self._captured]
            watched = tuple(at + len(self.draws) * (at >= len(given)) for at in tapes.watched(sources))
            is_nested = tapes.may_be_differentiated_twice(sources)
            if tapes.have_tangents(sources):
                raise StaysEager("is differentiated in forward mode")
            taped = self._for_tapes(watched, is_nested) if watched else None
        before = gradients.values_of(self.variables if is_nested else self.written)
        drawn = [draw.make() for draw in self.draws]
        if taped:
            run = functools.partial(taped, before=before, is_nested=is_nested)
        try:
            outputs = run([*given, *drawn, *self._captured])
        except tf.errors.OpError:
            if not self._is_a_model:
                raise
        else:
            return self._finish(outputs)
        gradients.put_back(before)  # so that the eager call gives its own error
        with draws.replaced(self.draws, drawn):
            return call.eagerly()

    def run_plainly(self, call: Call, drawn: Sequence[tf.Tensor]) -> Any:
        """Run it on these random numbers, unseen by any tape."""
        return self._finish(self._plain([*map(_as_tensor, call.parts.tensors), *drawn, *self._captured]))

    def losses(self) -> list[list[tf.Tensor]]:
        """Return what each layer has added to the model's losses."""
        return [list(self._edition.added_losses(layer)) for layer in self._layers]

    def set_losses(self, losses: Sequence[Sequence[tf.Tensor]]) -> None:
        for layer, own in zip(self._layers, losses, strict=True):
            self._edition.added_losses(layer)[:] = own

    def _body(self, call: Call, *tensors: tf.Tensor) -> list[tf.Tensor]:
        args, kwargs = assemble(call.form, tensors)
        with draws.replaced(self.draws, tensors[len(call.parts.tensors) :]):
            result = call.method(call.owner, *args, **kwargs)
        parts = Parts()
        self._result = parts.form_of(result if self._is_a_model else None)
        self._losses = [[parts.position_of(each) for each in own] for own in self.losses()]
        if parts.variables:
            raise Unsupported("a variable as its result")
        # The tape of an eager call could give the gradient of one result for another, as Grad-CAM asks it to.
        self._has_inner_results = _feed_one_another(
            [parts.tensors[position] for position in parts.visible], parts.tensors
        )
        return parts.tensors

    def _finish(self, outputs: Sequence[tf.Tensor]) -> Any:
        self.set_losses([[outputs[position] for position in own] for own in self._losses])
        return assemble(self._result, outputs) if self._is_a_model else self._counter

    def _for_tapes(self, watched: Positions, is_nested: bool) -> TapedTrace:
        if self._has_inner_results:
            raise StaysEager("returns a tensor that another of its results is computed from")
        if GradientsSeen.a_jacobian or (is_nested and GradientsSeen.of_a_gradient):
            raise StaysEager("may be differentiated twice, or for a Jacobian")
        if watched not in self._taped:
            try:
                self._taped[watched] = TapedTrace(self.trace, self._outputs, watched)
            except Exception:  # some op has no gradient, which an eager tape minds only if it gets there
                self._taped[watched] = None
        if (taped := self._taped[watched]) is None:
            raise StaysEager("has an op without a gradient")
        return taped


def _as_tensor(value: Any) -> tf.Tensor:
    return tf.convert_to_tensor(value) if type(value) is np.ndarray else value


def _feed_one_another(firsts: Sequence[tf.Tensor], results: Sequence[tf.Tensor]) -> bool:
    """Tell whether a gradient could flow from any of a graph's results to one of `firsts`."""
    pending, seen = [each for each in results if tf.is_symbolic_tensor(each)], set()
    for tensor in pending:  # which grows as the loop goes
        for source in () if tensor.dtype.is_integer or tensor.dtype.is_bool else tensor.op.inputs:
            if id(source) not in seen:
                seen.add(id(source))
                pending.append(source)
    return any(id(each) in seen for each in firsts if each.dtype.is_floating)
