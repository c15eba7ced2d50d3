"""Builds the layers that a first batch would, so that a checkpoint's weights have somewhere to go."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

from safetrain._private import models
from safetrain.errors import CheckpointError
from safetrain.state.archive import check_storable


def configs_of(layers: Sequence[Any]) -> list[Any]:
    """Return what each layer was built for, with the same for those inside it."""
    return [[_config(layer), configs_of(models.direct_sublayers(layer))] for layer in layers]


def build(layers: Sequence[Any], configs: Sequence[Any]) -> None:
    for layer, (config, inner) in zip(layers, configs, strict=False):
        if config and not layer.built:
            # A model may need its inputs' dtype, which no config has. Its layers can be built one by one.
            with contextlib.suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                layer.build_from_config(config)
        build(models.direct_sublayers(layer), inner)


def _config(layer: Any) -> Any:
    with contextlib.suppress(CheckpointError):
        check_storable(config := layer.get_build_config() if layer.built else None)
        return config
    return None
