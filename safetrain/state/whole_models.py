"""Makes Keras's saving of a model atomic. By itself it empties the file first, so a failure loses the best model."""

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetrain.state import disk

_SUFFIXES = (".h5", ".hdf5", ".keras", ".json")


def save_whole(save: Callable[..., Any], model: Any, /, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `save` or `save_weights` for a hidden folder, and then move what it wrote into place."""
    is_local = (
        isinstance(filepath, (str, Path)) and ":/" not in str(filepath)[2:] and Path(filepath).suffix in _SUFFIXES
    )
    may_overwrite = args[0] if args else kwargs.get("overwrite", True)
    target = Path(os.path.realpath(filepath)) if is_local and may_overwrite else None
    if target is None or target.is_dir() or not os.access(target.parent, os.W_OK):
        return save(model, filepath, *args, **kwargs)
    folder, name = target.with_name(f".safetrain-unfinished-{target.name}"), Path(filepath).name
    shutil.rmtree(folder, ignore_errors=True)  # which a killed run may have left
    folder.mkdir(exist_ok=True)
    try:
        result = save(model, str(folder / name), *args, **kwargs)
        for draft in sorted(folder.iterdir(), key=lambda each: each.name == name):  # shards before their index
            _move(draft, target if draft.name == name else target.with_name(draft.name))
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return result


def _move(draft: Path, target: Path) -> None:
    with contextlib.suppress(OSError), open(draft, "r+b") as file:  # not every mount lets a file be opened again
        disk.sync(file.fileno())
    try:
        os.replace(draft, target)
    except OSError:  # as for a single file that is bound into a container, or a mount that can't rename
        shutil.copyfile(draft, target)
