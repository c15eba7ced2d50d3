"""TensorFlow's private names for telling which function one of AutoGraph's converted copies stands for."""

import inspect
import types

from safetrain._private.access import Module, needed

_api = Module("tensorflow.python.autograph.impl.api")


@needed
def is_generated(code: types.CodeType) -> bool:
    return "__autograph_generated_file" in code.co_filename


def is_its_own(frame: types.FrameType) -> bool:
    """Tell whether a frame is AutoGraph's, through which converted code makes each of its calls."""
    return frame.f_globals.get("__name__", "").startswith("tensorflow.python.autograph.")


@needed
def original(frame: types.FrameType) -> types.FunctionType | None:
    """Return the function whose copy runs in a frame. One that is defined inside a copy has none."""
    caller = frame.f_back
    if caller is None or caller.f_code is not _api.converted_call.__code__:
        return None
    target = caller.f_locals.get("target_entity")  # unset if a builtin, such as `sum`, is running a generator
    function = getattr(target, "__func__", target)
    return function if inspect.isfunction(function) else None
