"""One trace of a step's body."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain._private import caches, graphs
from safetrain.data import nests
from safetrain.data.layout import Layout, StaticLeaf
from safetrain.fingerprints.programs import exact_digest
from safetrain.memory import collection
from safetrain.tracing import shared_programs, xla_guards, xla_rule
from safetrain.tracing.copying import running_ops
from safetrain.tracing.devices import Device
from safetrain.tracing.options import Jit
from safetrain.tracing.rewrites.catalogue import Choice, rewriting
from safetrain.tracing.rewrites.sites import Site

Body = Callable[[Any], Any]


class _DroppedGraphs:
    """A flag that says that traces were dropped. Their graphs are cycles, which Python may leave alone for long."""

    present = False

    @classmethod
    def note(cls, gradients: Sequence[str]) -> None:
        graphs.drop_gradients(gradients)
        cls.present = True


def collect_dropped_traces() -> None:
    """Free the graphs of the traces that were dropped since the last call, if there are any."""
    if _DroppedGraphs.present:
        collection.collect_young()
        _DroppedGraphs.present = False


class Trace:
    """A step's body, traced as a function from a layout's tensors to flat outputs, and what XLA would make of it.

    `function` holds the body's ops and no others. The `guards` go into a copy, which an XLA `Program` makes.
    """

    def __init__(
        self,
        body: Body,
        layout: Layout,
        jit: Jit,
        device: Device,
        *,
        differentiable: bool = False,
        fuses_products: bool | None = None,
        rewrites: Choice | None = None,
    ) -> None:
        collect_dropped_traces()
        self.layout, self.device, self.jit = layout, device, jit
        self.fuses_products = fuses_products
        """Whether TensorFlow may fuse its matrix products with their biases. None leaves that to the process's room."""
        self.verdict = xla_rule.XlaVerdict()
        self.is_ruined_by_xla = False
        """Whether XLA is forced on a step that it makes far slower."""
        self.compiles_only_alone = False
        """Whether XLA has refused it in a loop, where no value of the batch can be a constant."""
        self.guards = xla_guards.guards_for(jit, device)
        self._tree: nests.Tree = None
        self._is_tensor: list[bool] = []
        self._choice = Choice() if rewrites is None else rewrites.under_xla() if jit.forced else rewrites
        self.compiles_rewrites = self._choice.compiles
        self.sites: list[Site] = []
        """Where the rewrites act."""

        gradients: list[str] = []
        this = weakref.proxy(self)  # TensorFlow may keep the traced closure

        def step(*tensors: Any) -> list[Any]:
            try:
                return this._record(body, tensors, jit)
            finally:
                gradients.extend(custom_gradients(tf.compat.v1.get_default_graph()))

        weakref.finalize(self, _DroppedGraphs.note, gradients).atexit = False
        tried = None
        while tried != self._choice:  # a rewrite that couldn't give the gradient asked of it has left the choice
            tried, specs = self._choice, [spec.type_spec() for spec in layout.specs]
            self.function = tf.function(step, autograph=False).get_concrete_function(*specs)
        # The registry would pin the graph for good, and the optimizer alone adds an entry to each trace.
        if not differentiable:
            graphs.drop_gradients(gradients)
        # A tape works out gradients that nobody asks for, such as a frozen backbone's. Those never run.
        running = set(running_ops(self.graph)) if self.sites else set()
        self.sites = [site for site in self.sites if not running.isdisjoint(site.ops)]
        self.rewrites = {site.rewrite.name for site in self.sites}
        """The names of the rewrites that it uses."""
        self.variables = graphs.captured_variables(self.function)
        own_outputs = self.function.structured_outputs[: sum(self._is_tensor)]
        self.output_specs: list[tf.TypeSpec] = [tf.type_spec_from_value(output) for output in own_outputs]

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        return graphs.call_flat(self.function, components(tensors))

    @property
    def graph(self) -> tf.Graph:
        return self.function.graph

    @functools.cached_property
    def exact_digest(self) -> bytes | None:
        """A checksum that traces with interchangeable XLA programs share; None if its program would hold state."""
        return exact_digest(self.function) if shared_programs.can_be_shared(self.function) else None

    @functools.cached_property
    def kinds_of_site(self) -> frozenset[str]:
        return frozenset(site.kind for site in self.sites)

    @functools.cached_property
    def can_draw_as_xla_does(self) -> bool:
        return xla_guards.can_draw_as_xla_does(self.graph)

    @functools.cached_property
    def graph_guards(self) -> xla_guards.Guards:
        """What it needs on the plain graph, to give the numbers of its own plan."""
        swaps = self.jit is Jit.LIKE_KERAS and any(map(xla_guards.is_swappable, graphs.all_ops(self.graph)))
        return xla_guards.Guards.XLA_DRAWS if swaps else xla_guards.Guards.NONE

    @functools.cached_property
    def written_variables(self) -> list[tf.Variable]:
        return graphs.written_variables(self.function)

    def pack(self, outputs: Sequence[Any]) -> Any:
        """Return flat outputs in the structure that the body gave them."""
        remaining = iter(outputs)
        return nests.unflatten(self._tree, [next(remaining) if is_tensor else None for is_tensor in self._is_tensor])

    def _record(self, body: Body, tensors: Sequence[Any], jit: Jit) -> list[Any]:
        with graphs.xla_control_flow(jit.forced), rewriting(self._choice) as context:
            result = body(nests.unflatten(self.layout.tree, self.layout.fill(tensors)))
        self.sites, context.sites, self._choice = context.sites, [], self._choice.without(context.spoiled)
        leaves, self._tree = nests.flatten(result)
        leaves = [None if isinstance(leaf, tf.Operation) else leaf for leaf in leaves]
        self._is_tensor = [leaf is not None for leaf in leaves]
        outputs = [_output(leaf) for leaf in leaves if leaf is not None]
        graph = tf.compat.v1.get_default_graph()
        if not self.device.is_gpu:
            self.fuses_products = caches.bound_fused_shapes(graph, self.fuses_products)
        if jit is Jit.AUTO:
            self.verdict = xla_rule.judge(graph, on_cpu=not self.device.is_gpu)
        self.is_ruined_by_xla = jit.forced and not self.device.is_gpu and xla_rule.is_ruinous_on_a_cpu(graph)
        return outputs


def components(tensors: Sequence[Any]) -> Sequence[tf.Tensor]:
    """Return sparse and ragged tensors as the dense ones that they are made of."""
    if all(isinstance(tensor, tf.Tensor) for tensor in tensors):
        return tensors
    return tf.nest.flatten(tensors, expand_composites=True)


def is_static(layout: Layout) -> bool:
    """Tell whether all of a layout's tensors are dense, with no axis left open."""
    return all(isinstance(leaf, StaticLeaf) or (leaf.dense and None not in leaf.shape) for leaf in layout.leaves)


def _output(leaf: Any) -> Any:
    if isinstance(leaf, (tf.SparseTensor, tf.RaggedTensor, tf.experimental.ExtensionType)):
        return leaf
    return tf.identity(tf.convert_to_tensor(leaf.item() if isinstance(leaf, np.generic) else leaf))


def custom_gradients(graph: tf.Graph) -> Iterator[str]:
    """Yield a graph's registry entries, but not those of a `tf.function` that it calls, which others may share."""
    for op in graphs.all_ops(graph, graphs.is_control_flow):
        if op.type == "IdentityN" and (name := graphs.custom_gradient_name(op)):
            yield name
