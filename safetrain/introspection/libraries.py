"""Tells the libraries that a checkpoint leaves alone from installed code, which is as much a part of a run as any."""

import dataclasses
import inspect
import sys
import types
from collections.abc import Collection
from typing import Any

from safetrain import packages
from safetrain.introspection.authorship import is_users

# Their objects hold native memory, connections or screens, and no state of a run that could be put back.
_OPAQUE = frozenset(
    (
        *packages.KERAS,
        *sys.stdlib_module_names,
        *"""
        safetrain tensorflow tensorboard tensorflow_probability tensorflow_hub numpy pandas polars pyarrow h5py zarr
        dask datasets torch jax jaxlib matplotlib seaborn plotly PIL cv2 IPython ipykernel ipywidgets rich tqdm psutil
        absl google requests urllib3 boto3 botocore sqlalchemy mlflow wandb neptune comet_ml clearml aim dvclive ray
        loguru wrapt pytest _pytest
        """.split(),  # noqa: SIM905
    )
)
# Their objects hold plain state. Their code is too large to follow, and is no part of what a user edits.
_LARGE = frozenset(
    """
    keras_hub keras_nlp keras_cv keras_tuner autokeras scikeras sonnet optuna sklearn scipy skimage transformers
    tokenizers albumentations imgaug nltk librosa gym gymnasium joblib ml_collections omegaconf pydantic attr
    """.split()  # noqa: SIM905
)


def package_of(value: Any) -> str:
    """Return the top-level package of a function, a frame, a class or a module, or of any other object's class."""
    if inspect.isfunction(value) or inspect.isframe(value):
        return str((value.f_globals if inspect.isframe(value) else value.__globals__).get("__name__")).partition(".")[0]
    name = value.__name__ if inspect.ismodule(value) else (value if inspect.isclass(value) else type(value)).__module__
    return str(name).partition(".")[0]


def is_followed(value: Any) -> bool:
    """Tell whether the code of a function, a class, a module or an object's class is the user's or a helper's."""
    return _is_users_or_outside(value, _OPAQUE) and _is_users_or_outside(value, _LARGE)


def holds_state(value: Any) -> bool:
    """Tell whether an object's attributes may be state of the run."""
    is_made = type(value).__module__ == "types" and dataclasses.is_dataclass(value)  # `make_dataclass`, before 3.12
    return is_made or _is_users_or_outside(value, _OPAQUE)


def _is_users_or_outside(value: Any, libraries: Collection[str]) -> bool:
    is_code = isinstance(value, (types.FunctionType, types.FrameType, type, types.ModuleType))
    # A user's own module may be called "datasets".
    return package_of(value) not in libraries or is_users(value if is_code else type(value))
