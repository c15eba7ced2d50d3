"""StateBuffer: the last few values of something, in one variable that never grows."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from safetrain import arguments
from safetrain._private import editions
from safetrain.variables import raw

_unconverted = tf.autograph.experimental.do_not_convert
_Base: Any = object


class _Buffer(_Base):
    """The implementation of StateBuffer, as a mixin for the Layer class of either edition of Keras."""

    def __init__(self, shape: int | Sequence[int], *, length: int, dtype: Any = "float32", **kwargs: Any) -> None:
        super().__init__(dtype=tf.as_dtype(dtype).name, **{**kwargs, "autocast": False})
        sizes = shape if isinstance(shape, (Sequence, tf.TensorShape)) else [shape]
        self.value_shape = tuple(arguments.count("shape", size) for size in sizes)
        self.length = arguments.count("length", length)
        self.values = self.add_weight(
            name="values",
            shape=(self.length, *self.value_shape),
            initializer="zeros",
            dtype=self.dtype,
            trainable=False,
        )
        self.built = True

    @_unconverted
    def push(self, value: Any) -> None:
        """Put `value` in front, and drop the oldest."""
        value = tf.cast(tf.convert_to_tensor(value, dtype_hint=self.dtype), self.dtype)
        if not value.shape.is_compatible_with(self.value_shape):
            raise ValueError(
                f"`{self.name}` holds values of shape {self.value_shape}, but was pushed one of shape {value.shape}. "
                "Reshape the value (a batch axis counts), or make the buffer with that shape."
            )
        newest = tf.stop_gradient(tf.ensure_shape(value, self.value_shape))[None]
        raw(self.values).assign(tf.concat([newest, self.read()[:-1]], axis=0), read_value=False)

    @_unconverted
    def read(self) -> tf.Tensor:
        """Return the values, newest first, with the shape `[length, *shape]`."""
        return tf.stop_gradient(raw(self.values).read_value())

    @_unconverted
    def reset(self) -> None:
        """Set every value back to zero."""
        raw(self.values).assign(tf.zeros(self.values.shape, self.dtype), read_value=False)

    def call(self, value: Any) -> tf.Tensor:
        self.push(value)
        return self.read()

    def compute_output_spec(self, value: Any) -> keras.KerasTensor:
        return keras.KerasTensor(self.values.shape, self.dtype)

    def get_config(self) -> dict[str, Any]:
        own = {"shape": self.value_shape, "length": self.length, "dtype": self.dtype}
        return {"name": self.name, "trainable": self.trainable, **own}


@keras.saving.register_keras_serializable(package="safetrain")
class StateBuffer(_Buffer, keras.Layer):
    """A layer that holds the last `length` values of shape `shape`, zeros at first. No gradient flows through it.

    It is updated in place, so it works inside `tf.range` loops and under XLA, and it is saved with its model.
    Calling the layer pushes a value and returns `read()`. One that is made inside a `tf_keras` layer, or called on
    its symbolic input, is a layer of that Keras.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        edition = editions.at_work()
        if cls is StateBuffer and edition is not editions.of(cls):
            return _made_for(edition)(*args, **kwargs)
        return super().__new__(cls, *args, **kwargs)

    @_unconverted
    def __call__(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        if (edition := editions.of(value)) is editions.of(self):
            return super().__call__(value, *args, **kwargs)
        if "twin" not in vars(self):  # from now on, the two share one variable
            twin = _made_for(edition)(**self.get_config())
            twin.values.assign(self.read())
            self.__dict__.update(twin=twin, values=twin.values)
        return self.twin(value, *args, **kwargs)


def _made_for(edition: editions.Edition) -> Any:
    """Return the StateBuffer class of an edition of Keras."""
    kind = edition.derive(_Buffer, "layers.Layer", "StateBuffer")
    edition.keras.saving.get_custom_objects()["StateBuffer"] = kind
    return kind
