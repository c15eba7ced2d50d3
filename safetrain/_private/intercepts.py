"""The private functions of TensorFlow that the cures stand in front of, and the one way of doing that."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from safetrain._private.access import optional
from safetrain._private.counters import loaded

Handler = Callable[..., Any]
"""A function that gets the original first, and then a call's arguments."""

_FUNCTIONS = "tensorflow.python.eager.polymorphic_function"
PLACES = {
    "a function is called": f"{_FUNCTIONS}.tracing_compilation:call_function",
    "a trace is looked for": f"{_FUNCTIONS}.tracing_compilation:_maybe_define_function",
    "a trace is made": f"{_FUNCTIONS}.tracing_compilation:_create_concrete_function",
    "a function's traces are listed": f"{_FUNCTIONS}.polymorphic_function:Function._list_all_concrete_functions",
    "a traced graph is finished": f"{_FUNCTIONS}.transform:apply_func_graph_transforms",
    "a trace is called": f"{_FUNCTIONS}.concrete_function:ConcreteFunction._call_flat",
    "the runtime calls a function": f"{_FUNCTIONS}.atomic_function:AtomicFunction.call_flat",
    "a graph is made": "tensorflow.python.framework.ops:Graph.__init__",
    "a constant is made": "tensorflow.python.framework.ops:_create_graph_constant",
    "a session is made": "tensorflow.python.client.session:BaseSession.__init__",
    "a session runs": "tensorflow.python.client.session:BaseSession.run",
    "a tape is opened": "tensorflow.python.eager.backprop:GradientTape.__enter__",
    "an iterator is made": "tensorflow.python.data.ops.iterator_ops:OwnedIterator.__init__",
    "an iterator is read": "tensorflow.python.data.ops.iterator_ops:OwnedIterator._next_internal",
    "a data set becomes a tensor": "tensorflow.python.data.ops.dataset_ops:DatasetSpec._to_tensor_list",
    "a variable is made": "tensorflow.python.ops.gen_resource_variable_ops:var_handle_op",
    "a custom gradient is traced": "tensorflow.python.ops.custom_gradient:_graph_mode_decorator",
    "py_function": "tensorflow.python.ops.gen_script_ops:eager_py_func",
    "numpy_function": "tensorflow.python.ops.gen_script_ops:py_func",
    "stateless numpy_function": "tensorflow.python.ops.gen_script_ops:py_func_stateless",
    "the kernels are cleared": "tensorflow.python.pywrap_tfe:TFE_ContextClearCaches",
    "an op's seeds are chosen": "tensorflow.python.framework.random_seed:get_seed",
    "a tape is played back": "tensorflow.python.eager.imperative_grad:imperative_grad",
    "a Jacobian is taken": "tensorflow.python.eager.backprop:GradientTape.jacobian",
    "a batch's Jacobian is taken": "tensorflow.python.eager.backprop:GradientTape.batch_jacobian",
    "an op seed is drawn": "tensorflow.python.eager.context:internal_operation_seed",
    "NumPy opens a text file": "numpy.lib._datasource:open",
    "Keras promotes dtypes": "keras.src.backend.common.dtypes:_lattice_result_type",
}


@contextlib.contextmanager
def intercepted(place: str, handler: Handler) -> Iterator[None]:
    """Send the calls of one of the `PLACES`, or of any "module:name", to `handler` for the length of the block."""
    with contextlib.ExitStack() as undo:
        if found := _find(PLACES.get(place, place)):
            undo.enter_context(wrapped(*found, handler))
        yield


@contextlib.contextmanager
def wrapped(owner: Any, name: str, handler: Handler) -> Iterator[None]:
    """Send the calls of a module's or a class's function to `handler`, in every thread, for the length of the block."""
    is_own, is_on = name in vars(owner), True
    original = vars(owner)[name] if is_own else _inherited(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs) if is_on else original(*args, **kwargs)

    setattr(owner, name, loaded("autograph.impl.api").autograph_artifact(wrapper))
    try:
        yield
    finally:
        is_on = False
        if vars(owner)[name] is wrapper:  # or else a later wrapper calls this one, which now passes calls on
            setattr(owner, name, original) if is_own else delattr(owner, name)


def _inherited(kind: type, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(kind, name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(kind, self), name)(*args, **kwargs)

    return method


@optional(None)
def _find(address: str) -> tuple[Any, str] | None:
    module, _, path = address.partition(":")
    *classes, name = path.split(".")
    owner = functools.reduce(getattr, classes, importlib.import_module(module))
    getattr(owner, name)
    return owner, name
