"""Gives Keras 2's random layers their state in variables, as its own `enable_tf_random_generator()` would have."""

import secrets
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from safetrain._private import models
from safetrain._private.access import needed


@needed
def of(tops: Sequence[Any]) -> list[tf.Variable]:
    """Return the state of each random layer inside these. One that has none, and draws with stateful ops, gets one."""
    layers = [layer for top in tops for layer in models.all_layers(top)]
    sources = [source for layer in layers if (source := vars(layer).get("_random_generator")) is not None]
    for number, source in enumerate(sources):
        if source._rng_type == source.RNG_LEGACY_STATEFUL:
            seed = secrets.randbits(62) if models.global_seed() is None else models.global_seed()
            with tf.init_scope():
                generator = tf.random.Generator.from_seed([number, source._seed or 0, seed], alg="philox")
            vars(source).update(_rng_type=source.RNG_STATEFUL, _generator=generator, _built=True)
    return [source._generator.state for source in sources if getattr(source, "_generator", None) is not None]
