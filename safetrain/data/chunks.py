"""The unit in which data reaches a step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from safetrain.data.layout import Layout


class Chunk(NamedTuple):
    """The batches `start` to `stop` of a stack of batches that share a layout; or one batch, if not `stacked`."""

    layout: Layout
    tensors: list[Any]
    stacked: bool = False
    start: int = 0
    stop: int = 1
    marks: Sequence[str] = ()
    """Among workers, at a pass's start: some marks of its order, of which one at least must be the same for all."""

    @property
    def steps(self) -> int:
        return self.stop - self.start

    def split(self, steps: int) -> tuple["Chunk", "Chunk | None"]:
        """Return the first `steps` batches and the rest, both on the same tensors."""
        if steps >= self.steps:
            return self, None
        return self._replace(stop=self.start + steps), self._replace(start=self.start + steps)

    def batch(self, index: int) -> list[Any]:
        return [tensor[index] for tensor in self.tensors] if self.stacked else self.tensors
