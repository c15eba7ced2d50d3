"""The `Rewrite` type, the context in which a rewrite runs, and the conditions that rewrites share."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from safetrain._private import graphs, keras_methods
from safetrain._private.layers import PatchTarget

# Below this many elements an op's cost is mostly the executor's, and XLA does best with the whole step.
_LARGE = 1 << 17
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv")

Tensors = Sequence[Any]


@dataclass(frozen=True)
class Rewrite:
    """A replacement for a function of Keras's, or of TensorFlow's."""

    name: str
    """The name that plans show and checkpoints pin."""
    places: Callable[[], Iterable[PatchTarget]]
    apply: Callable[..., Any]
    """Takes the context, Keras's function and its arguments. Returns the result, or NotImplemented to decline."""
    suits_xla: bool = False
    """Whether its ops may be part of a step that is compiled whole. The others keep their step on the graph."""
    is_checked_last: bool = False
    """Whether the last site of a kind is checked, and not the first. The last weight's gradient comes soonest."""
    scope_of: Callable[..., Callable[[], Any]] = lambda *_: contextlib.nullcontext
    """Takes the first argument of a call. Returns a scope that puts back what it holds only during that call."""


class RewriteContext:
    """The context of the rewrites in one trace: which may act, which have, and helpers to give them a gradient.

    Args:
        compiles: Whether the rewrites may use `xla_clusters`.
    """

    def __init__(self, graph: tf.Graph, names: Sequence[str], *, compiles: bool) -> None:
        self._graph, self.names, self._compiles = graph, names, compiles
        self.sites: list[Any] = []
        self.spoiled: set[str] = set()
        """The rewrites that were asked for more than a first gradient. If any, the trace must be made again."""
        self.absorbed: list[tf.Operation] = []
        """The earlier ops whose work a rewrite does again within its own, in their order."""
        self.needs_graph = False
        self._searched = 0

    def is_being_traced(self) -> bool:
        """Tell whether ops are now being added to this trace itself. Inside a loop or a branch, none can be checked."""
        return tf.compat.v1.get_default_graph() is self._graph and not (
            tf.executing_eagerly() or graphs.is_vectorised()
        )

    def stays_on_graph(self) -> bool:
        """Tell whether what is traced so far rules out compiling the whole step."""
        if not self.needs_graph:
            ops = self._graph.get_operations()
            if any(op.type.startswith(_CONVOLUTIONS) for op in ops[self._searched :]):
                return True
            self._searched = len(ops)
        return self.needs_graph

    def can_compile(self, *tensors: Any) -> bool:
        """Tell whether an XLA cluster may take these tensors, which needs their shapes to be static."""
        return self._compiles and all(each is None or each.shape.is_fully_defined() for each in tensors)

    def with_gradient(
        self,
        name: str,
        forward: Callable[..., tuple[Tensors, Tensors]],
        backward: Callable[[Tensors, Tensors, Tensors], Tensors] | None,
        inputs: Tensors,
    ) -> list[tf.Tensor]:
        """Return the outputs of `forward`, with `backward` as their gradient. Any input may be None.

        Args:
            forward: From the inputs to the outputs, and to what else `backward` needs.
            backward: From the inputs, those saved tensors and the outputs' gradients to the inputs' gradients.
                None, if no gradient is expected.
        """
        graph, given = tf.compat.v1.get_default_graph(), [each for each in inputs if each is not None]

        def run(*tensors: tf.Tensor) -> Any:
            remaining = map(tf.stop_gradient, tensors)
            cut = [None if each is None else next(remaining) for each in inputs]
            outputs, saved = forward(*cut)

            def gradient(*upstream: Any) -> list[Any]:
                if backward is None or tf.compat.v1.get_default_graph() is not graph or graphs.is_vectorised():
                    return self._spoil(name, tensors)
                dense = [tf.convert_to_tensor(each) for each in upstream]
                shaped = [
                    tf.ensure_shape(d, y.shape) if d.shape != y.shape else d
                    for d, y in zip(dense, outputs, strict=True)
                ]
                found = backward(cut, saved, [tf.stop_gradient(each) for each in shaped])
                wanted = [d for d, each in zip(found, inputs, strict=True) if each is not None]
                return self._first_order_only(name, wanted, [*tensors, *dense])

            return list(outputs), gradient

        return tf.custom_gradient(run)(*given)

    def _first_order_only(self, name: str, gradients: Tensors, sources: Tensors) -> list[Any]:
        """Wrap gradients so that differentiating them, as a gradient penalty does, marks the rewrite as spoiled."""
        present = [each for each in gradients if each is not None]

        def run(*tensors: tf.Tensor) -> Any:
            return list(tensors[: len(present)]), lambda *_: self._spoil(name, tensors)

        passed = iter(tf.custom_gradient(run)(*present, *sources))
        return [None if each is None else next(passed) for each in gradients]

    def _spoil(self, name: str, tensors: Tensors) -> list[Any]:
        """Mark a rewrite as spoiled, and return zeros as its gradients.

        The trace must come to its end, since an error would leave the variables that it has made without values.
        """
        self.spoiled.add(name)
        return [tf.zeros_like(each) if each.dtype.is_floating else None for each in tensors]


def vjp(what: tuple[Callable[..., tf.Tensor], Hashable], upstream: tf.Tensor, *inputs: Any) -> list[Any]:
    """Return the vector-Jacobian product of a function with its settings, for each float input; None for the others."""
    function, settings = what
    floats = [each for each in inputs if each is not None and each.dtype.is_floating]
    output = function(settings, *inputs)
    found = dict(zip(map(id, floats), tf.gradients(output, floats, upstream), strict=True))
    return [found.get(id(each)) for each in inputs]


def is_plain(*tensors: Any) -> bool:
    """Tell whether these are dense float32 tensors of known rank."""
    return all(isinstance(x, tf.Tensor) and x.dtype == tf.float32 and x.shape.rank is not None for x in tensors)


def is_stock(part: Any, kinds: Sequence[type], *methods: str) -> bool:
    """Tell whether a layer or an optimizer is one of Keras's own classes, with these methods as Keras wrote them."""
    present = (name for name in methods if hasattr(part, name) and not _is_our_stand_in(getattr(part, name)))
    return type(part) in kinds and all(keras_methods.is_stock(part, name) for name in present)


def _is_our_stand_in(method: Any) -> bool:
    """Tell whether a method is a rewrite's, which only ever takes the place of the library's own."""
    return getattr(method, "__globals__", {}).get("__package__") == __package__


def is_large(count: int, times: float = 1) -> bool:
    """Tell whether `count` reaches a rewrite's size threshold, which is `times` the base threshold."""
    return count >= times * _LARGE


def elements(tensor: tf.Tensor) -> int:
    """Return a tensor's size, or 0 if its shape is open."""
    return tensor.shape.num_elements() or 0
