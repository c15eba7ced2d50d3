"""What differs on Apple silicon with the tensorflow-metal plugin. TensorFlow loads only on such a machine."""

import functools
import importlib.metadata
import platform
import re

from safetrain.errors import SafeTrainError
from safetrain.messages import warn

_FIRST_TENSORFLOW_WITHOUT_METAL = (2, 20)
_TOLERANCE = 1e-2  # far above a GPU's rounding, and far below a skipped ReLU


def active() -> bool:
    """Return whether TensorFlow computes on a Mac's GPU, where there is no XLA."""
    if platform.system() != "Darwin":
        return False
    import tensorflow as tf

    return bool(tf.config.get_visible_devices("GPU"))


@functools.cache
def check_once() -> None:
    """Warn if Metal gets a Dense + ReLU layer wrong, as its users have reported. Does nothing elsewhere."""
    if active() and (fault := wrong_results()):
        warn(fault)


def wrong_results() -> str | None:
    """Compare Dense + ReLU in a graph on the default device with NumPy, and describe a mismatch."""
    import numpy as np
    import tensorflow as tf

    rng = np.random.default_rng(0)
    x, kernel, bias = (rng.standard_normal(shape, dtype="float32") for shape in ((32, 16), (16, 16), (16,)))

    # The ops of a Dense layer, without one: making it would use up a layer name and a draw of the user's seed.
    @tf.function(autograph=False)
    def dense_relu(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # Keras has added the bias in both ways, and a plugin can fuse each differently.
        transposed = tf.transpose(kernel) @ tf.transpose(x) + bias[:, None]
        return tf.nn.relu(tf.nn.bias_add(x @ kernel, bias)), tf.nn.relu(transposed)

    with tf.init_scope():
        by_bias_add, by_add = dense_relu(*map(tf.constant, (x, kernel, bias)))
        results = np.stack([by_bias_add.numpy(), by_add.numpy().T])
    error = float(np.abs(results - np.maximum(x @ kernel + bias, 0)).max())
    if error <= _TOLERANCE:
        return None
    return (
        f"On this Mac's GPU, Dense + ReLU differs from NumPy by {error:.3g}, so models would train wrongly. Compute on "
        'the CPU: call tf.config.set_visible_devices([], "GPU") right after importing TensorFlow, or '
        "`pip uninstall tensorflow-metal`."
    )


def refuse_broken_install() -> None:
    """Raise SafeTrainError if the Metal plugin would make `import tensorflow` fail. Imports no TensorFlow."""
    if fault := broken_install():
        raise SafeTrainError(fault)


def broken_install() -> str | None:
    """Describe the clash between the installed TensorFlow and tensorflow-metal, if there is one."""
    plugin = installed_version("tensorflow-metal")
    tensorflow = installed_version("tensorflow") if plugin else None
    # A later plugin may well load, so only the known ones are refused.
    if plugin is None or tensorflow is None or release(plugin) > (1, 2):
        return None
    if release(tensorflow) >= _FIRST_TENSORFLOW_WITHOUT_METAL:
        return (
            f"tensorflow-metal {plugin} can't be loaded by TensorFlow {tensorflow}, so `import tensorflow` fails. "
            'To use the GPU: pip install "tensorflow>=2.18,<2.20". To use the CPU: pip uninstall tensorflow-metal.'
        )
    if release(plugin) < (1, 2) and release(tensorflow) >= (2, 18):
        return (
            f"tensorflow-metal {plugin} is too old for TensorFlow {tensorflow}, so `import tensorflow` fails. "
            "To fix it: pip install tensorflow-metal==1.2.0."
        )
    return None


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def release(version: str) -> tuple[int, ...]:
    """Return the major and minor number of a version, such as (2, 20) for "2.20.0rc0"."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])
