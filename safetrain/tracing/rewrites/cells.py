"""The elementwise part of a recurrent cell: all that lies between its two products and its next state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tensorflow as tf

Activation = Callable[[tf.Tensor], tf.Tensor]


@dataclass(frozen=True)
class Simple:
    """The cell of a SimpleRNN. A step's gradient needs only its `sums` (pre-activations) and previous states."""

    activation: Activation
    gate: Activation

    def sums(self, given: tf.Tensor, recurrent: tf.Tensor) -> tf.Tensor:
        """Return the pre-activations, from the input's product with its kernel (`given`) and the state's."""
        return given + recurrent

    def to_given(self, gradient: tf.Tensor) -> tf.Tensor:
        """Return the gradient of the input's product, given that of the sums."""
        return gradient

    def to_recurrent(self, gradient: tf.Tensor) -> tf.Tensor:
        """Return the gradient of the state's product, given that of the sums."""
        return gradient

    def advance(self, sums: tf.Tensor, states: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Return the next states."""
        return [self.activation(sums)]


@dataclass(frozen=True)
class Lstm(Simple):
    """The cell of an LSTM."""

    def advance(self, sums: tf.Tensor, states: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        input_gate, forget_gate, candidate, output_gate = tf.split(sums, 4, -1)
        carry = self.gate(forget_gate) * states[1] + self.gate(input_gate) * self.activation(candidate)
        return [self.gate(output_gate) * self.activation(carry), carry]


@dataclass(frozen=True)
class Gru(Simple):
    """The cell of a GRU with `reset_after`. The candidate's two products stay apart, since only one is reset."""

    def sums(self, given: tf.Tensor, recurrent: tf.Tensor) -> tf.Tensor:
        gates = 2 * given.shape[-1] // 3
        return tf.concat([given[:, :gates] + recurrent[:, :gates], given[:, gates:], recurrent[:, gates:]], -1)

    def to_given(self, gradient: tf.Tensor) -> tf.Tensor:
        return gradient[..., : 3 * gradient.shape[-1] // 4]

    def to_recurrent(self, gradient: tf.Tensor) -> tf.Tensor:
        units = gradient.shape[-1] // 4
        return tf.concat([gradient[..., : 2 * units], gradient[..., 3 * units :]], -1)

    def advance(self, sums: tf.Tensor, states: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        update, reset, given, recurrent = tf.split(sums, 4, -1)
        kept = self.gate(update)
        return [kept * states[0] + (1 - kept) * self.activation(given + self.gate(reset) * recurrent)]
