"""`safetrain.step`: a `tf.function` that can't retrace without bound, go stale or freeze Python silently."""

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

import tensorflow as tf

from safetrain import arguments
from safetrain._private import graphs
from safetrain.steps.dispatch import Dispatcher, Settings


class SafeStep:
    """A traced function. As a method, it has separate traces for each instance, which go when that does."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any], owner: Any = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options, self._owner = function, options, owner
        self._slot = f"_safetrain_step_{getattr(function, '__qualname__', '')}"
        self._own_calls: Dispatcher | None = None

    def __get__(self, instance: Any, kind: type | None = None) -> "SafeStep":
        if instance is None or self._owner is not None:
            return self
        if not hasattr(instance, "__dict__"):
            raise TypeError(
                f"A step keeps its traces on the instance, so add '__dict__' to {type(instance).__name__}.__slots__."
            )
        return SafeStep(types.MethodType(self._function, instance), self._options, instance)

    @property
    def trace_count(self) -> int:
        """How many traces have been made."""
        return self._calls().traces.count

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tf.config.functions_run_eagerly():
            return self._function(*args, **kwargs)
        if not tf.executing_eagerly():  # part of a larger trace
            return graphs.with_autograph(self._function)(*args, **kwargs)
        calls = self._calls()
        return calls(self._function, calls.bind(args, kwargs))

    def _calls(self) -> Dispatcher:
        home, slot = (vars(self), "_own_calls") if self._owner is None else (vars(self._owner), self._slot)
        if home.get(slot) is None:
            home[slot] = Dispatcher(
                getattr(self._function, "__name__", "step"), _settings(self._function, **self._options)
            )
        return home[slot]


@overload
def step(fn: Callable[..., Any], /, **options: Any) -> SafeStep: ...
@overload
def step(**options: Any) -> Callable[[Callable[..., Any]], SafeStep]: ...
def step(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    *,
    signature: Sequence[Any] | None = None,
    static: str | Iterable[str] = (),
    max_traces: int = 8,
    jit: bool = False,
) -> Any:
    """Trace a function or method, for a loop that stays yours.

    A Python number is static until it varies, and a tensor from then on. An axis is static until it varies, and open
    from then on. NumPy floats become `floatx`.

    Args:
        signature: Tensor specs for the first arguments, as `tf.function`'s `input_signature`.
        static: The names of arguments whose numbers must stay Python numbers.
        max_traces: The cap on traces, and on the shapes that XLA compiles; further shapes run on the plain graph.
        jit: Compile with XLA.

    Raises:
        RetraceError: From a call that would pass `max_traces`; it names what keeps changing.
        TraceError: From the first call, if tracing would freeze a counter, a list or a NumPy draw.
    """
    if not isinstance(jit, bool):
        raise ValueError(f"`jit` must be True or False, but is {jit!r}.")
    if signature is not None and not (
        isinstance(signature, (tuple, list))
        and all(isinstance(spec, tf.TypeSpec) for spec in tf.nest.flatten(signature))
    ):
        raise TypeError(f"`signature` must be a list with a tf.TensorSpec for each argument, but is {signature!r}.")
    options: dict[str, Any] = {
        "specs": signature or (),
        "static": frozenset([static] if isinstance(static, str) else static),
        "max_traces": arguments.count("max_traces", max_traces),
        "jit": jit,
    }

    def decorate(function: Callable[..., Any]) -> SafeStep:
        if not callable(function):
            raise TypeError(f"`step` takes a function, but got {function!r}. Pass its options by keyword.")
        if graphs.is_traced(function):
            function = graphs.body_of(function)
        _settings(function, **options)  # checks them
        return SafeStep(function, options)

    return decorate if fn is None else decorate(fn)


def _settings(function: Callable[..., Any], specs: Sequence[Any], static: frozenset[str], **others: Any) -> Settings:
    signature = inspect.signature(function)
    names = list(signature.parameters)
    if unknown := static - set(names):
        raise ValueError(f"`static` names {sorted(unknown)}, but the function's arguments are {names}.")
    if len(specs) > len(names):
        raise ValueError(f"`signature` has {len(specs)} specs, but the function's arguments are {names}.")
    return Settings(signature, dict(zip(names, specs, strict=False)), static, **others)
