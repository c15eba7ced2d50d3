"""One step's split form."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from safetrain.data import nests
from safetrain.data.layout import Layout, LeafSpec
from safetrain.tracing.options import Jit
from safetrain.tracing.splitting.assembly import Assembly
from safetrain.tracing.splitting.division import Division
from safetrain.tracing.splitting.proof import require_proof
from safetrain.tracing.splitting.rows import Rows, UnsplittableError
from safetrain.tracing.trace import Trace

_REMEMBERED_PROOFS = 64


class Splitter:
    """The maker of a step's split traces, for batches that differ in their number of rows.

    Args:
        layout: Theirs, with the batch axis open.
        example: A real batch's layout.
        make_trace: Traces the step, without rewrites.

    Raises:
        UnsplittableError: If the step can't run in parts at all.
    """

    def __init__(self, layout: Layout, example: Layout, make_trace: Callable[[Layout], Trace]) -> None:
        if not all(spec.dense for spec in layout.specs):
            raise UnsplittableError("its batches are sparse or ragged, and only dense ones can be cut into parts")
        try:
            self._open = make_trace(layout)
        except Exception as error:  # the step has been traced for the whole batch, so the open axis is the cause
            raise UnsplittableError(
                "it needs the batch size as a Python number (use tf.shape(x)[0] in place of x.shape[0] or len(x))"
            ) from error
        self.example = example
        with _any_failure_as_a_reason():
            self._division = Division(Rows(self._open, example))
            self.bytes_joined = self._division.bytes_joined()
            """The bytes for each row that outlast its part."""

        self.dependence = functools.lru_cache(_REMEMBERED_PROOFS)(functools.partial(_dependence, self._division))
        """For a layout and a size: why such parts may give another result than the whole batch, or None."""

    def trace(self, layout: Layout, size: int, jit: Jit) -> Trace:
        """Return the step for batches of `layout`, in parts of at most `size` rows."""

        def body(batch: Any) -> Any:
            leaves = zip(nests.flatten(batch)[0], layout.leaves, strict=True)
            outputs = Assembly(
                self._division, [leaf for leaf, spec in leaves if isinstance(spec, LeafSpec)], size
            ).run()
            structure = self._open.function.structured_outputs
            return self._open.pack(tf.nest.pack_sequence_as(structure, outputs, expand_composites=True))

        # The copied ops have lost their marks, and must get none from the shapes that this process has seen.
        return Trace(body, layout, jit if jit.forced else Jit.OFF, self._open.device, fuses_products=True)


def _dependence(division: Division, layout: Layout, size: int) -> str | None:
    if division.coupling.value:
        return division.coupling.value
    try:
        with _any_failure_as_a_reason():
            require_proof(division, layout, size)
    except UnsplittableError as error:
        return str(error)
    return None


@contextlib.contextmanager
def _any_failure_as_a_reason() -> Iterator[None]:
    """Turn any error into UnsplittableError, since a step whose graph defeats us may still fit whole."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UnsplittableError(f"its graph can't be rearranged ({error!r:.200})") from error
