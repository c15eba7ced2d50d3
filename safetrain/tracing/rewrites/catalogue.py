"""The list of rewrites, a step's choice among them, and the patches that put them in Keras's place."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from safetrain._private import scopes
from safetrain.tracing.rewrites import (
    absorption,
    adam,
    attention,
    batch_norm,
    convolution,
    cross_entropy,
    depthwise,
    dropout,
    einsum_dense,
    gelu,
    grouped,
    layer_norm,
    recurrent,
    transpose,
)
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext
from safetrain.tracing.rewrites.sites import Site

REWRITES = (
    batch_norm.REWRITE,
    convolution.REWRITE,
    depthwise.REWRITE,
    grouped.REWRITE,
    recurrent.REWRITE,
    layer_norm.REWRITE,
    einsum_dense.REWRITE,
    attention.REWRITE,
    attention.WITH_DROPOUT,
    absorption.REWRITE,
    gelu.REWRITE,
    dropout.REWRITE,
    transpose.REWRITE,
    cross_entropy.REWRITE,
    adam.REWRITE,
)
NAMES = tuple(rewrite.name for rewrite in REWRITES)
_LIBRARIES = ("keras.src.", "tensorflow.python.")


@dataclass(frozen=True)
class Choice:
    """The rewrites that a step's traces may use. Each still has its own conditions."""

    names: tuple[str, ...] = ()
    compiles: bool = False
    """Whether they may compile parts of the step with XLA."""

    def within(self, other: "Choice") -> "Choice":
        names = tuple(name for name in self.names if name in other.names)
        return Choice(names, bool(names) and self.compiles and other.compiles)

    def without(self, names: set[str]) -> "Choice":
        return dataclasses.replace(self, names=tuple(name for name in self.names if name not in names))

    def under_xla(self) -> "Choice":
        """Return what is left for a step that is compiled whole."""
        return self.within(Choice(tuple(rewrite.name for rewrite in REWRITES if rewrite.suits_xla)))


@contextlib.contextmanager
def rewriting(choice: Choice) -> Iterator[RewriteContext]:
    """Have the chosen rewrites act on the graph that is being traced, and on no other."""
    context = RewriteContext(tf.compat.v1.get_default_graph(), choice.names, compiles=choice.compiles)
    with (
        scopes.patched(rewriting, _install) if choice.names else contextlib.nullcontext(),
        scopes.marked(RewriteContext, context),
    ):
        yield context


def _install() -> Callable[[], None]:
    with contextlib.ExitStack() as undo:
        for rewrite in REWRITES:
            for owner, name in rewrite.places():
                if _is_untouched(original := getattr(owner, name)):
                    if name in vars(owner):
                        undo.callback(setattr, owner, name, original)
                    else:
                        undo.callback(delattr, owner, name)
                    setattr(owner, name, _stand_in(rewrite, original))
        return undo.pop_all().close


def _is_untouched(function: Any) -> bool:
    """Tell whether a function is still the library's. `functools.wraps` hides a wrapper's module, not its globals."""
    return inspect.isfunction(function) and function.__globals__["__name__"].startswith(_LIBRARIES)


def _stand_in(rewrite: Rewrite, original: Callable[..., Any]) -> Callable[..., Any]:
    apply = tf.autograph.experimental.do_not_convert(rewrite.apply)

    @functools.wraps(original)  # it takes Keras's module too, which AutoGraph leaves alone
    def call(*args: Any, **kwargs: Any) -> Any:
        context = scopes.mark(RewriteContext)
        if context and rewrite.name in context.names and context.is_being_traced() and _fits(rewrite, args, kwargs):
            graph = tf.compat.v1.get_default_graph()
            count = len(graph.get_operations())
            result = apply(context, original, *args, **kwargs)
            if result is not NotImplemented:
                context.sites.append(Site(rewrite, original, args, kwargs, graph.get_operations()[count:]))
                context.needs_graph |= not rewrite.suits_xla
                return result
        return original(*args, **kwargs)

    return call


def _fits(rewrite: Rewrite, args: Any, kwargs: Any) -> bool:
    """Tell whether the rewrite takes these arguments. A later Keras may pass one that it knows nothing of."""
    try:
        inspect.signature(rewrite.apply).bind(None, None, *args, **kwargs)
    except TypeError:
        return False
    return True
