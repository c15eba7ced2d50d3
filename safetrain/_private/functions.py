"""TensorFlow's private names for a `tf.function`'s cache of traces, and for the functions in the runtime's library.

`options` are what a `tf.function` hands to the tracer: its body, its attributes and its cache.
"""

import contextlib
import dataclasses
import types
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from safetrain._private import counters, graphs
from safetrain._private.access import Module, needed
from safetrain._private.intercepts import intercepted

_HOME = "tensorflow.python.eager.polymorphic_function"
atomic_function = Module(f"{_HOME}.atomic_function")
default_types = Module("tensorflow.core.function.trace_type.default_types")
function_context = Module(f"{_HOME}.function_context")
function_deserialization = Module("tensorflow.python.saved_model.function_deserialization")
function_pb2 = Module("tensorflow.core.framework.function_pb2")
function_type = Module("tensorflow.core.function.polymorphism.function_type")
function_type_utils = Module(f"{_HOME}.function_type_utils")
handle_data_util = Module("tensorflow.python.ops.handle_data_util")
save_context = Module("tensorflow.python.saved_model.save_context")
tf_method_target = Module(f"{_HOME}.tf_method_target")
tracing_compilation = Module(f"{_HOME}.tracing_compilation")


Signature = tuple[Sequence[Any], dict[str, Any]]
"""A call's arguments, with specs for its tensors."""


class Key(NamedTuple):
    """The key of a trace in a cache: the scopes that it was made in, and the types of its arguments."""

    scopes: Any
    signature: Any


@needed
def key_of_call(options: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Key:
    """Return the key under which TensorFlow looks for a call's trace. The function must have no `input_signature`."""
    bound = function_type_utils.canonicalize_function_inputs(
        args, kwargs, options.polymorphic_type, options.default_values, options.is_pure
    )
    captures = options.function_captures.capture_types if options.function_captures else {}
    signature, _ = function_type_utils.make_canonicalized_monomorphic_type(
        bound.args, bound.kwargs, captures, options.polymorphic_type
    )
    return Key(function_context.make_function_context(options.scope_type), signature)


@needed
def notes_of(owner: Any) -> dict[str, Any]:
    """Return a place for notes that a `tf.function` shares with all its options, given either."""
    captures = getattr(owner, "function_captures", None) or getattr(owner, "_function_captures", None)
    return {} if captures is None else vars(captures)


@needed
def listed_for_saving(signatures: Iterable[Signature]) -> list[Any]:
    """Return what makes a SavedModel that is being written hold a trace for each signature. Otherwise, nothing."""
    is_saving = save_context.in_save_context()
    return [types.SimpleNamespace(structured_input_signature=each) for each in signatures] if is_saving else []


@needed
def look_up(options: Any, key: Key) -> Any:
    """Return the cached trace that serves a key, or None."""
    return options.function_cache.lookup(key.signature, key.scopes)


@needed
def cached(options: Any) -> list[tuple[Key, Any]]:
    """Return the traces in a function's cache that were made with these options, oldest first."""
    entries = options.function_cache._primary.items()
    return [(Key(*key), trace) for key, trace in entries if key[0].scope_type == options.scope_type]


@needed
def forget(options: Any, key: Key) -> None:
    options.function_cache.delete(key.signature, key.scopes)


@needed
def without_captures(key: Key) -> Key:
    """Return a cached trace's key as its calls have it."""
    return key._replace(signature=type(key.signature)(key.signature.parameters.values()))


@needed
def serves(key: Key, call: Key) -> bool:
    """Tell whether a trace with this key would be chosen for a call."""
    return key.scopes == call.scopes and call.signature.is_supertype_of(key.signature)


@needed
def python_values(key: Key) -> tuple[Any, ...]:
    """Return the arguments that are part of a key by their values, such as numbers."""
    return tuple(each.value for each in _types_in(key) if isinstance(each, default_types.Literal))


@needed
def is_unreachable(key: Key) -> bool:
    """Tell whether a key names an object that has died, so that no call can have it again."""
    return any(isinstance(each, default_types.Weakref) and each._ref() is None for each in _types_in(key))


@needed
def users_body(options: Any) -> Any:
    """Return what was passed to `tf.function`. A method comes bound to its instance."""
    body = options.python_function
    while (inner := _inside_tensorflows_wrapper(body)) is not None:
        body = inner
    if isinstance(target := getattr(body, "__self__", None), tf_method_target.TfMethodTarget):
        return body.__func__.__get__(target.target)
    return body


@needed
def with_body(options: Any, body: Callable[..., Any]) -> Any:
    """Return options that trace another body into the same cache."""
    return dataclasses.replace(options, python_function=body, reduce_retracing=False)


@needed
def trace_apart(body: Callable[..., Any], specs: Sequence[tf.TensorSpec], like: Any = None) -> Any:
    """Trace a function of some tensors, and put it in no cache. `like` gives a function's attributes and AutoGraph."""

    def marked(*tensors: tf.Tensor) -> Any:
        graphs.claim(tf.compat.v1.get_default_graph(), graphs.APART)
        return body(*tensors)

    own = tracing_compilation.TracingOptions(marked, "call", autograph=False)
    if like is not None:
        own = dataclasses.replace(own, name=like.name, attributes=like.attributes, autograph=like.autograph)
    with intercepted("a trace is looked for", _leave_no_inner_trace):
        return tracing_compilation.trace_function(tuple(specs), {}, own)


def _leave_no_inner_trace(original: Callable[..., Any], args: Any, kwargs: Any, options: Any) -> Any:
    """Keep new traces out of inner functions' caches. One with open axes would serve those functions' later calls."""
    may_be_new = options.function_cache is not None and options.input_signature is None
    if may_be_new and graphs.is_inside(graphs.APART) and not look_up(options, key_of_call(options, args, kwargs)):
        options = dataclasses.replace(options, function_cache=None)
    return original(args, kwargs, options)


@needed
def has_late_captures(trace: Any) -> bool:
    """Tell whether a trace asks Python for one of its inputs on each call, as for a summary's step."""
    return any(map(callable, trace._captured_inputs))


@needed
def is_compiled(trace: Any) -> bool:
    return "_XlaMustCompile" in trace._attrs and trace._attrs["_XlaMustCompile"].b


@needed
def definitions(trace: Any) -> dict[str, Any]:
    """Return the FunctionDefs of a trace and of all that it calls, by name. Its own comes first."""
    return {name: function.cached_definition for name, function in _with_all_that_it_calls(trace).items()}


class RuntimeFunction:
    """A trace's function in the runtime's library, which XLA knows its program by. It holds no graph and no capture."""

    @needed
    def __init__(self, trace: Any) -> None:
        def without_graph(function: Any) -> Any:
            children = list(map(without_graph, function.children))
            return atomic_function.AtomicFunction(
                function.name, counters.eager_context(), function.function_type, children
            )

        self._function = without_graph(trace._inference_function)

    def __call__(self, tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Return the flat outputs, for the arguments followed by the captures."""
        return self._function.call_flat(*tensors)


class PagedTrace:
    """A trace as compressed bytes, from which it can be traced again without running the user's Python."""

    @needed
    def __init__(self, trace: Any) -> None:
        library = function_pb2.FunctionDefLibrary(function=definitions(trace).values())
        for definition, function in zip(library.function, _with_all_that_it_calls(trace).values(), strict=True):
            _describe_handles(definition, function.graph)
        for node in (node for function in library.function for node in function.node_def):
            if "_gradient_op_type" in node.attr and node.attr["_gradient_op_type"].s.startswith(b"CustomGradient-"):
                del node.attr["_gradient_op_type"]
        self._name, self._library = library.function[0].signature.name, zlib.compress(library.SerializeToString())
        self._output, self._captures = trace.function_type.output, list(trace.captured_inputs)
        self._variables = list(map(weakref.ref, trace.graph.variables))
        self.signature: Signature = trace.structured_input_signature

    @needed
    def body(self, *args: Any, **kwargs: Any) -> Any:
        """Add the trace's ops to the function that is being traced, whose arguments must be the same."""
        library = function_pb2.FunctionDefLibrary.FromString(zlib.decompress(self._library))
        loaded = function_deserialization.load_function_def_library(library, load_shared_name_suffix="")[self._name]
        loaded.graph.structured_outputs = outputs = list(loaded.graph.outputs)  # a definition doesn't tell
        signature = function_type.from_structured_signature(loaded.graph.structured_input_signature, outputs)
        function = type(loaded).from_func_graph(loaded.graph, signature, loaded._attrs)
        graph = tf.compat.v1.get_default_graph()
        arguments = [*graph.inputs]
        for variable in filter(lambda each: each is not None, (reference() for reference in self._variables)):
            graph.watch_variable(variable)
        outputs = tf.nest.flatten(function._call_flat(arguments, self._captures))
        return self._output.from_tensors(iter(each for each in outputs if isinstance(each, tf.Tensor)))


def _with_all_that_it_calls(trace: Any) -> dict[str, Any]:
    found, pending = {}, [trace._inference_function]
    for function in pending:  # which grows as the loop goes
        if (name := function.name.decode()) not in found:
            found[name] = function
            pending += function.children
    return found


def _describe_handles(definition: Any, graph: Any) -> None:
    """Write the dtypes and shapes of a function's variables into its definition. A gradient needs them."""
    for argument, tensor in zip(definition.signature.input_arg, graph.inputs, strict=False):
        if tensor.dtype == tf.resource and not argument.handle_data:
            for each in handle_data_util.get_resource_handle_data(tensor).shape_and_type:
                argument.handle_data.add(dtype=each.dtype, shape=each.shape)


def _types_in(key: Key) -> Iterator[Any]:
    pending = [parameter.type_constraint for parameter in key.signature.parameters.values()]
    for each in pending:  # which grows as the loop goes
        yield each
        if isinstance(each, (tuple, list, dict)):
            pending += each.values() if isinstance(each, dict) else each
        elif type(each).__module__ == default_types.__name__ and not isinstance(each, default_types.Literal):
            pending += vars(each).values()


def _inside_tensorflows_wrapper(function: Any) -> Any:
    with contextlib.suppress(AttributeError):
        if function.__globals__["__name__"].startswith(_HOME):
            return function.__wrapped__
    return None
