"""Temporary wrappers around the places where TensorFlow starts to keep something. They observe and change nothing."""

import contextlib
import inspect
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Protocol

from safetrain._private.counters import loaded
from safetrain._private.intercepts import wrapped

_MATRIX_OPS = ("MatMul", "BatchMatMul", "Conv", "DepthwiseConv", "Einsum")
_FASTEST_COMPILE = 0.01  # seconds
_OPS_OF_A_LARGE_TRACE = 2000


class Listener(Protocol):
    """An object that is told what TensorFlow does."""

    def stepped(self) -> None: ...
    def called(self, name: str) -> None: ...
    def traced(self, trace: Any, cache: Any, body: Any) -> None: ...
    def compiled(self, name: str, trace: Hashable, inputs: tuple[Hashable, ...]) -> None: ...
    def multiplied(self, shapes: Hashable) -> None: ...
    def added_op(self, graph: Any, op: Any) -> None: ...
    def registered_gradient(self, function: Any) -> None: ...
    def wrapped_py_function(self, eagerly: bool) -> None: ...
    def seeded(self, op_seed: int | None) -> None: ...
    def cleared_kernels(self) -> None: ...
    def used_tape(self, tape: Any) -> None: ...


class _Call(NamedTuple):
    """One finished call of a hooked function."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    seconds: float


class _Traits(NamedTuple):
    """The costly things that a traced graph does when it runs."""

    compiles: bool
    multiplies: bool


class Hooks:
    """The patches that report TensorFlow's doings to a listener, until `remove()`. TensorFlow must be imported."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._undo = contextlib.ExitStack()
        self._traits: weakref.WeakKeyDictionary[Any, _Traits] = weakref.WeakKeyDictionary()
        try:
            for owner, name, observer in self._targets():
                self._wrap(owner, name, observer)
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        self._undo.close()

    def _targets(self) -> Iterator[tuple[Any, str, Callable[..., None]]]:
        context, tape = loaded("eager.context").Context, loaded("eager.backprop").GradientTape
        yield loaded("eager.polymorphic_function.atomic_function").AtomicFunction, "call_flat", self._called
        yield loaded("eager.polymorphic_function.tracing_compilation"), "_create_concrete_function", self._traced
        yield loaded("framework.ops").Graph, "_create_op_internal", self._added_op
        yield loaded("ops.custom_gradient"), "_graph_mode_decorator", self._registered_gradient
        yield loaded("ops.script_ops"), "_internal_py_func", self._wrapped_py_function
        yield loaded("framework.random_seed"), "get_seed", self._seeded
        yield context, "clear_kernel_cache", self._cleared_kernels
        yield context, "_set_global_seed", self._cleared_kernels
        yield tape, "gradient", self._used_tape
        yield tape, "_push_tape", self._used_tape
        yield loaded("client.session").BaseSession, "_do_run", self._stepped
        yield loaded("data.ops.iterator_ops").OwnedIterator, "_next_internal", self._stepped
        yield loaded("ops.gen_math_ops"), "mat_mul", self._multiplied_in_graph
        for name in ("batch_mat_mul_v2", "batch_mat_mul_v3"):
            yield loaded("ops.gen_math_ops"), name, self._multiplied
        for name in ("conv2d", "conv3d", "depthwise_conv2d_native"):
            yield loaded("ops.gen_nn_ops"), name, self._multiplied

    def _wrap(self, owner: Any, name: str, observer: Callable[..., None]) -> None:
        def observed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = original(*args, **kwargs)
            with contextlib.suppress(Exception):  # a missed clue is better than a changed program
                observer(_Call(args, kwargs, result, time.perf_counter() - start))
            return result

        self._undo.enter_context(wrapped(owner, name, observed))

    def _called(self, call: _Call) -> None:
        if not _eager():
            return
        function, *inputs = call.args
        name = function.name.decode().removeprefix("__inference_").rpartition("_")[0]
        self._listener.called(name)
        traits = self._traits_of(function)
        if not any(traits):
            return
        tensors = [value for value in inputs if hasattr(value, "_shape_tuple") and value.dtype.name != "resource"]
        shapes = [tensor._shape_tuple() for tensor in tensors]
        if not traits.compiles:
            self._listener.multiplied(tuple(shapes))
        elif call.seconds > _FASTEST_COMPILE:
            # XLA also compiles anew for each value of an integer that decides a shape.
            sizes = [int(t) for t, shape in zip(tensors, shapes, strict=True) if not shape and t.dtype.name == "int32"]
            self._listener.compiled(name, function.name, (*filter(None, shapes), *sizes))

    def _traits_of(self, function: Any) -> _Traits:
        if (traits := self._traits.get(function)) is None:
            definition = function.cached_definition
            compiles = "_XlaMustCompile" in definition.attr and definition.attr["_XlaMustCompile"].b
            multiplies = any(node.op.startswith(_MATRIX_OPS) for node in definition.node_def)
            inner = [self._traits_of(child) for child in function.children]
            traits = self._traits[function] = _Traits(
                compiles or any(child.compiles for child in inner),
                multiplies or any(child.multiplies for child in inner),
            )
        return traits

    def _traced(self, call: _Call) -> None:
        options = call.args[3]
        self._listener.traced(call.result, options.function_cache, inspect.unwrap(options.python_function))

    def _added_op(self, call: _Call) -> None:
        if not call.args[0].building_function or call.args[0].version > _OPS_OF_A_LARGE_TRACE:
            self._listener.added_op(call.args[0], call.result)

    def _registered_gradient(self, call: _Call) -> None:
        self._listener.registered_gradient(call.args[0])

    def _wrapped_py_function(self, call: _Call) -> None:
        self._listener.wrapped_py_function(_eager())

    def _seeded(self, call: _Call) -> None:
        op_seed = call.args[0] if call.args else call.kwargs["op_seed"]
        if call.result[0] is not None and _eager():
            self._listener.seeded(None if op_seed is None else int(call.result[1]))

    def _cleared_kernels(self, call: _Call) -> None:
        self._listener.cleared_kernels()

    def _used_tape(self, call: _Call) -> None:
        if _eager():
            self._listener.used_tape(call.args[0])

    def _stepped(self, call: _Call) -> None:
        self._listener.stepped()

    def _multiplied_in_graph(self, call: _Call) -> None:
        if not _eager():  # oneDNN takes a plain MatMul only once the graph optimizer has fused it with a bias
            self._multiplied(call)

    def _multiplied(self, call: _Call) -> None:
        if _eager() or not loaded("ops.control_flow_util").GraphOrParentsInXlaContext(call.result.graph):
            self._listener.multiplied(str([getattr(value, "shape", None) for value in (*call.args[:1], call.result)]))


def _eager() -> bool:
    return loaded("eager.context").executing_eagerly()
