"""The start of a script under `safetrain run --patch`. It imports nothing that the script might set up first."""

import importlib
import importlib.util
import json
import os
import random
import sys
from pathlib import Path
from typing import Any

from safetrain.patching.imports import when_imported
from safetrain.patching.journal import Journal
from safetrain.patching.switch import Patch

_VARIABLE = "SAFETRAIN_PATCH"
_STARTUP = str(Path(__file__).with_name("startup"))


def environment(options: dict[str, Any], seed: int | None, journals: str | None) -> dict[str, str]:
    """Return the variables that make a Python process call `start`."""
    own_path = os.environ.get("PYTHONPATH")
    orders = {"options": options, "seed": seed, "journals": journals, "PYTHONPATH": own_path}
    # A script that numbers its classes in a set's order would number them anew after each restart.
    hashing = (
        {} if seed is None or os.environ.get("PYTHONHASHSEED", "random") != "random" else {"PYTHONHASHSEED": str(seed)}
    )
    return {_VARIABLE: json.dumps(orders), "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, own_path])), **hashing}


def start() -> None:
    orders = json.loads(os.environ.pop(_VARIABLE))
    _step_aside(orders["PYTHONPATH"])
    if (seed := orders["seed"]) is not None:
        # A script that sets no seed would split its data and draw its weights anew after each restart.
        random.seed(seed)
        when_imported("numpy.random", lambda: sys.modules["numpy.random"].seed(seed))

    Patch(orders["options"], Journal(orders["journals"]), by_command=True)


def _step_aside(own_path: str | None) -> None:
    """Leave the path as it was, so that the script's children aren't patched, and run any other `sitecustomize`."""
    sys.path.remove(os.environ.pop("PYTHONPATH").partition(os.pathsep)[0])  # which may be another copy's `_STARTUP`
    if own_path is not None:
        os.environ["PYTHONPATH"] = own_path
    ours = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)
