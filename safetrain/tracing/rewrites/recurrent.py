"""LSTM, GRU and SimpleRNN with their large products outside the loop over time.

Keras's loop has six matrix products a time step, counting its gradient's. Four of them, the input's and both kernels'
gradients, need no earlier time step, so each becomes one large product.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras import activations, layers

from safetrain._private import graphs
from safetrain.tracing.rewrites import cells, time_loops, wide_loops, xla_clusters
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, Tensors, is_large, is_plain, is_stock

_NAME = "recurrent layers"
_CELLS = {layers.LSTMCell: cells.Lstm, layers.GRUCell: cells.Gru, layers.SimpleRNNCell: cells.Simple}
_LAYERS = (layers.LSTM, layers.GRU, layers.SimpleRNN, layers.RNN)
_ACTIVATIONS = (activations.tanh, activations.sigmoid, activations.relu, activations.linear)
_GUESSED_SIZE = 64
_WIDE_BATCH = 128
# In multiplications a time step. Beyond this the graph's faster product outweighs its cost for each op.
_MOST_TO_COMPILE = 1 << 24


def _apply(
    context: RewriteContext, _: Any, layer: Any, sequences: Any, initial_state: Any, mask: Any, training: Any = False
) -> Any:
    cell = layer.cell
    first = [tf.convert_to_tensor(each) if layer.stateful else each for each in tf.nest.flatten(initial_state)]
    if not _is_supported(layer, sequences, first, mask) or tf.is_tensor(training):
        return NotImplemented
    rows, is_taped = sequences.shape[0], graphs.is_taping()
    compiles = context.can_compile(sequences) and rows * math.prod(cell.recurrent_kernel.shape) <= _MOST_TO_COMPILE
    if not (is_taped or compiles):  # hoisting would hold all steps' products, where Keras holds one
        return NotImplemented
    x, keep = tf.transpose(sequences, [1, 0, 2]), None
    if mask is not None:
        keep = tf.transpose(tf.cast(mask, tf.bool))[..., None]
    if layer.go_backwards:
        x, keep = tf.reverse(x, [0]), None if keep is None else tf.reverse(keep, [0])
    # The layer has drawn its dropout masks, and the cell holds them.
    drop_input = _stacked(cell.get_dropout_mask(None)) if training and cell.dropout else None
    drop = _stacked(cell.get_recurrent_dropout_mask(None)) if training and cell.recurrent_dropout else None
    by_row = [x, keep, drop_input, drop]

    if not is_taped or (compiles and rows >= _WIDE_BATCH and x.shape[-1] <= 2 * cell.units):
        results = _within_the_loop(context, layer, by_row, first, is_taped=is_taped)
    else:
        results = _hoisted(context, layer, by_row, first, xla_clusters.call if compiles else _on_the_graph)
    states = results[: len(first)]
    outputs = results[-1] if layer.return_sequences else states[0][None]
    if keep is not None:
        outputs = tf.where(_output_mask(layer, keep), outputs, 0.0)
    return outputs[-1], tf.transpose(outputs, [1, 0, 2]), states


def _is_supported(layer: Any, sequences: Any, first: Tensors, mask: Any) -> bool:
    cell = layer.cell
    return bool(
        is_stock(layer, _LAYERS, "call")
        and is_stock(cell, list(_CELLS), "call", "_compute_carry_and_output", "_compute_carry_and_output_fused")
        and not layer.unroll
        and is_plain(sequences, *first)
        and cell.compute_dtype == cell.variable_dtype == "float32"
        and cell.built
        and cell.activity_regularizer is None
        and getattr(cell, "reset_after", True)
        and cell.activation in _ACTIVATIONS
        and getattr(cell, "recurrent_activation", activations.linear) in _ACTIVATIONS
        and max(cell.dropout, cell.recurrent_dropout) < 1
        and sequences.shape[2:] == cell.kernel.shape[:1]
        and 0 not in sequences.shape
        and all(state.shape == [sequences.shape[0], cell.units] for state in first)
        and (mask is None or (isinstance(mask, tf.Tensor) and mask.shape == sequences.shape[:2]))
        and is_large((sequences.shape[0] or _GUESSED_SIZE) * (sequences.shape[1] or _GUESSED_SIZE) * cell.units)
    )


def _stacked(masks: Any) -> tf.Tensor:
    return tf.stack(tf.nest.flatten(masks))


def _output_mask(layer: Any, keep: tf.Tensor) -> tf.Tensor:
    """Return where a masked layer outputs its state. Elsewhere, as before a row's first real step, it outputs zero."""
    if layer.zero_output_for_mask:
        return keep if layer.return_sequences else keep[-1:]
    return tf.cumsum(tf.cast(keep, tf.int32)) > 0 if layer.return_sequences else tf.reduce_any(keep, 0, keepdims=True)


def _weights(cell: Any) -> Tensors:
    """Return the kernel, the bias, the recurrent kernel and the recurrent bias, which only a GRU has."""
    bias = tf.convert_to_tensor(cell.bias) if cell.use_bias else None
    bias, recurrent_bias = tf.unstack(bias) if bias is not None and bias.shape.rank == 2 else (bias, None)
    return tf.convert_to_tensor(cell.kernel), bias, tf.convert_to_tensor(cell.recurrent_kernel), recurrent_bias


def _kind(cell: Any) -> cells.Simple:
    return _CELLS[type(cell)](cell.activation, getattr(cell, "recurrent_activation", activations.linear))


def _results(layer: Any, last: Tensors, previous: Tensors) -> Tensors:
    """Return the last states, followed by the outputs of all steps if the layer returns sequences."""
    return [*last, *([tf.concat([previous[0][1:], last[0][None]], 0)] if layer.return_sequences else [])]


def _on_the_graph(loop: Callable[..., Any], cell: cells.Simple, tensors: Tensors) -> Any:
    return loop(cell, *tensors)


def _hoisted(context: RewriteContext, layer: Any, by_row: Tensors, first: Tensors, run: Callable[..., Any]) -> Tensors:
    """Run a layer with the input's product and the kernels' gradients hoisted out of the loop over time."""
    kind, count = _kind(layer.cell), len(first)

    def forward(*inputs: Any) -> tuple[Tensors, Tensors]:
        last, saved = run(time_loops.forward, kind, inputs)
        return _results(layer, last, saved[1:]), saved

    def backward(inputs: Tensors, saved: Tensors, upstream: Tensors) -> Tensors:
        (_, kernel, bias, keep, drop, *_), (sums, *previous) = inputs, saved
        d_outputs = upstream[-1] if layer.return_sequences else None
        tensors = [sums, kernel, keep, drop, d_outputs, *previous, *upstream[:count]]
        d_first, (d_sums,) = run(time_loops.backward, kind, tensors)
        d_recurrent = kind.to_recurrent(d_sums)
        d_kernel = time_loops.kernel_gradient(previous[0], drop, d_recurrent)
        d_bias = None if bias is None else tf.raw_ops.BiasAddGrad(out_backprop=d_recurrent)
        return [kind.to_given(d_sums), d_kernel, d_bias, None, None, *d_first]

    (x, keep, drop_input, drop), weights = by_row, _weights(layer.cell)
    given = time_loops.product(x, drop_input, *weights[:2])
    return context.with_gradient(_NAME, forward, backward, [given, *weights[2:], keep, drop, *first])


def _within_the_loop(
    context: RewriteContext, layer: Any, by_row: Tensors, first: Tensors, *, is_taped: bool
) -> Tensors:
    """Run a layer with all its products inside a compiled loop over time, which keeps only the states."""
    kind, count, rows = _kind(layer.cell), len(first), first[0].shape[0]
    kept = count if is_taped else int(layer.return_sequences)
    # A compiled loop keeps to one core, so the halves of a wide batch run side by side.
    sizes = [rows // 2, rows - rows // 2] if rows >= _WIDE_BATCH else [rows]

    def forward(*inputs: Any) -> tuple[Tensors, Tensors]:
        last, previous = xla_clusters.call(wide_loops.forward, (kind, kept), inputs)
        return _results(layer, last, previous), previous

    def backward(inputs: Tensors, previous: Tensors, upstream: Tensors) -> Tensors:
        d_outputs = upstream[-1] if layer.return_sequences else None
        tensors = [*inputs[:4], d_outputs, *inputs[4:-count], *previous, *upstream[:count]]
        d_x, d_weights, d_first = xla_clusters.call(wide_loops.backward, kind, tensors)
        return [d_x, None, None, None, *d_weights, *d_first]

    def split(tensor: Any) -> Tensors:
        return [None] * len(sizes) if tensor is None else tf.split(tensor, sizes, -2)

    weights = _weights(layer.cell)
    parts = [
        context.with_gradient(_NAME, forward, backward if is_taped else None, [*part[:4], *weights, *part[4:]])
        for part in zip(*map(split, [*by_row, *first]), strict=True)
    ]
    return [tf.concat(pieces, -2) for pieces in zip(*parts, strict=True)]


def _with_its_masks(layer: Any) -> Callable[[], Any]:
    """Return a scope in which the cell has the dropout masks that it has now."""
    masks = {name: value for name, value in vars(layer.cell).items() if name.endswith("dropout_mask")}

    @contextlib.contextmanager
    def scope() -> Iterator[None]:
        vars(layer.cell).update(masks)
        try:
            yield
        finally:
            vars(layer.cell).update(dict.fromkeys(masks))

    return scope


# LSTM and GRU come to this loop once they have found that cuDNN can't serve them.
REWRITE = Rewrite(_NAME, lambda: [(keras.layers.RNN, "inner_loop")], _apply, suits_xla=True, scope_of=_with_its_masks)
