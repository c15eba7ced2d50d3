"""Sources that yield batch after batch: what they share, generators, and other libraries' loaders."""

import abc
import collections
import concurrent.futures
import contextlib
import functools
import inspect
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future
from typing import Any, NamedTuple

import tensorflow as tf

from safetrain._private import graphs
from safetrain.data import nests
from safetrain.data.batches import Batch, stack
from safetrain.data.buckets import Padder
from safetrain.data.chunks import Chunk
from safetrain.data.layout import Layout
from safetrain.data.source import Consumed, ResumePoint, Source, SourceIdentity
from safetrain.fingerprints.computation import Fingerprint, of_tensors
from safetrain.memory.interrupter import raise_in
from safetrain.memory.usage import Trimmer
from safetrain.memory.watch import WaitEnded


class Prepare(NamedTuple):
    """The conversion and the padding of each of the user's batches."""

    convert: Callable[[Any], Batch]
    pad: Padder | None = None

    def __call__(self, nest: Any) -> Batch:
        batch = self.convert(nest)
        return self.pad(batch) if self.pad else batch

    def again(self, batches: Iterable[Batch]) -> list[Batch]:
        """Pad the first batches, now that later ones have shown which lengths vary."""
        return [self.pad(batch) if self.pad else batch for batch in batches]


# A slow source hands over what it has after this long, so that the bar, the guard and Ctrl-C stay alive.
_COLLECT_SECONDS = 0.05
_JOIN_SECONDS = 5.0
_TRIES_TO_END_A_WAIT = 12  # and no time limit, which one garbage collection could use up
_STILL_READING = "The pipeline can't be cancelled, and goes on reading until this process ends."


class _Reader:
    """One background thread. Unlike an executor's, it can't keep Python alive if a generator never returns."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="safetrain-reader", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((job, future))
        return future

    def close(self, *, waits: bool) -> None:
        self._jobs.put(None)
        self._thread.join(_JOIN_SECONDS * waits)

    def _work(self) -> None:
        for job, future in iter(self._jobs.get, None):
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)


class StreamSource(Source):
    """A source whose batches arrive one by one.

    It stacks neighbouring batches of one layout, and collects the next stack while the last one trains.
    """

    def __init__(self, prepare: Prepare) -> None:
        self._prepare = prepare
        self._pass = self._index = 0
        self._iterator: Iterator[Any] | None = None
        self._waiting: collections.deque[Batch] = collections.deque()
        self._failure: Exception | None = None
        self._reader: _Reader | None = None
        self._ahead: Future[Chunk | None] | None = None
        self._races_with_hooks = False
        self._trim = Trimmer()
        self._puller: int | None = None
        self._wait_ended = self._is_stuck = self._has_cut_a_read = False

    @abc.abstractmethod
    def _open(self) -> Iterator[Any]:
        """Return the user's batches from the position that was last sought."""

    def layouts(self, most: int) -> list[Layout]:
        while len(self._waiting) < most and self._pull():
            pass
        if self._failure and not self._waiting:
            raise self._failure
        self._waiting = collections.deque(self._prepare.again(self._waiting))
        return [batch.layout for batch in self._waiting]

    def seek(self, data_pass: int, index: int = 0) -> None:
        had_buffers = self._iterator is not None
        self._forget()
        self._pass, self._index = data_pass, index
        if had_buffers:  # left to malloc, they stay in the arenas of threads that the next pass doesn't use
            self._trim()

    def first_batches(self, *, has_drawn: bool) -> Fingerprint | None:
        return of_tensors([batch.values for batch in self._waiting])

    def take_up(self, seed: int, first_pass: int) -> None:
        self._pass = first_pass

    def end_wait(self) -> None:
        self._wait_ended, self._has_cut_a_read = True, self._has_cut_a_read or self._puller is not None
        self._break_in()

    def read(self, budget: int | None, *, singly: bool = False) -> Chunk | None:
        ahead, self._ahead = self._ahead, None
        # This thread never reads, since no signal could reach it inside a native call.
        chunk = self._result(ahead or self._in_background(lambda: self._collect(1 if singly else budget)))
        if chunk is not None and budget != chunk.steps and not (singly and self._races_with_hooks):
            most = 1 if singly else budget and budget - chunk.steps
            self._ahead = self._in_background(lambda: self._collect(most))
        return chunk

    def close(self) -> None:
        if self._reader:
            self._reader.close(waits=not self._is_stuck)
        self._reader = self._ahead = None
        self._forget()

    def _break_in(self) -> None:
        if (thread := self._puller) is not None:
            raise_in(thread, WaitEnded)

    def _in_background(self, job: Callable[[], Any]) -> Future[Any]:
        self._reader = self._reader or _Reader()
        return self._reader.submit(functools.partial(_on, graphs.requested_device(), job))

    def _result(self, future: Future[Any]) -> Any:
        if not self._comes(future):
            raise WaitEnded(_STILL_READING)
        return future.result()

    def _comes(self, future: Future[Any]) -> bool:
        """Wait for the reader. Give up if the wait has been ended, and the reader can't be stopped."""
        tries = itertools.count()
        while not self._is_stuck and not _is_done_within(future, _COLLECT_SECONDS):
            if self._wait_ended:
                self._is_stuck = next(tries) == _TRIES_TO_END_A_WAIT
                self._break_in()
        return future.done()

    def _wait_for_reader(self) -> None:
        if self._ahead and not self._comes(self._ahead):
            self._ahead = None

    def _forget(self) -> None:
        self._wait_for_reader()
        self._ahead = self._iterator = self._failure = None
        self._waiting.clear()

    def _pull(self) -> bool:
        """Put one more batch in the queue. An error waits its turn, behind the batches before it."""
        if self._failure:
            return False
        if self._iterator is None:
            self._iterator = self._open()
        batch = None
        try:
            self._puller = threading.get_ident()
            batch = None if self._wait_ended else self._prepare(next(self._iterator))
        except StopIteration:
            self._iterator = iter(())
        except Exception as error:
            self._failure = error
        finally:
            self._puller = None
        if self._wait_ended:  # a cancelled pipeline may fail, end, or give a short batch
            self._failure = WaitEnded()
        elif batch is not None:
            self._waiting.append(batch)
            return True
        return False

    def _collect(self, most: int | None) -> Chunk | None:
        if not (self._waiting or self._pull()):
            if self._failure:
                raise self._failure
            return None
        batches = [self._waiting.popleft()]
        layout, deadline = batches[0].layout, time.monotonic() + _COLLECT_SECONDS
        if (capacity := layout.capacity_with(text := batches[0].text_bytes())) == 1:
            return batches[0].alone()
        layout_has_text = any(spec.dtype == tf.string for spec in layout.specs)
        while len(batches) < min(capacity, most or capacity) and time.monotonic() < deadline:
            if not (self._waiting or self._pull()) or self._waiting[0].layout != layout:
                break
            batches.append(self._waiting.popleft())
            if layout_has_text:
                text += batches[-1].text_bytes()
                capacity = min(capacity, layout.capacity_with(text // len(batches)))
        return stack(batches)


class GeneratorSource(StreamSource):
    """The batches of a generator. It can't start again, so each pass goes on from where the last one stopped."""

    def __init__(self, generator: Iterator[Any], prepare: Prepare) -> None:
        super().__init__(prepare)
        self._generator = generator
        self._own = getattr(generator, "generator", generator)  # as the patch wraps one
        self._is_new = inspect.isgenerator(self._own) and inspect.getgeneratorstate(self._own) == inspect.GEN_CREATED

    def _open(self) -> Iterator[Any]:
        return self._generator

    def seek(self, data_pass: int, index: int = 0) -> None:
        pass

    def consumed(self) -> Consumed:
        return Consumed(python=[self._own])

    def first_batches(self, *, has_drawn: bool) -> Fingerprint | None:
        return super().first_batches(has_drawn=has_drawn) if self._is_new else None

    def why_inexact(self, *, has_changed: bool = False) -> str:
        return "a generator can't be rewound. Use arrays, a memory map or a seeded tf.data pipeline"

    def close(self) -> None:
        super().close()
        del self._generator, self._own


class LoaderSource(StreamSource):
    """The batches of a torch DataLoader or a grain data set."""

    def __init__(self, loader: Iterable[Any], prepare: Prepare) -> None:
        super().__init__(prepare)
        self._loader, self.starts_processes = loader, bool(getattr(loader, "num_workers", 0))

    @property
    def batches(self) -> int | None:
        try:
            return len(self._loader) if isinstance(self._loader, Sized) else None
        except TypeError:  # a loader over a data set of unknown length
            return None

    def _open(self) -> Iterator[Any]:
        return iter(self._loader)

    def resume(self, to: ResumePoint) -> None:
        self.seek(to.data_pass)
        if to.batch and not to.is_final:
            self._iterator = self._open()
            discard(self._iterator, to.batch, to.progress)

    def consumed(self) -> Consumed:
        return Consumed(python=[self._loader.dataset] if hasattr(self._loader, "dataset") else [])

    def first_batches(self, *, has_drawn: bool) -> Fingerprint | None:
        """PyTorch shuffles and augments with a generator of its own."""
        return None if hasattr(self._loader, "sampler") else super().first_batches(has_drawn=has_drawn)

    def why_inexact(self, *, has_changed: bool = False) -> str:
        return "a data loader keeps its own random state. Put its generator's state in `track`, or use arrays"

    def close(self) -> None:
        super().close()
        del self._loader


class PaddedSource(StreamSource):
    """The batches of ragged arrays, which become dense on their way to a bucket."""

    def __init__(self, arrays: Source, prepare: Prepare) -> None:
        super().__init__(prepare)
        self._arrays, self.rows = arrays, arrays.rows

    @property
    def batches(self) -> int | None:
        return self._arrays.batches

    def _open(self) -> Iterator[Any]:
        self._arrays.seek(self._pass, self._index)
        while chunk := self._arrays.read(None):
            yield nests.unflatten(chunk.layout.tree, chunk.layout.fill(chunk.tensors))

    def state(self, index: int, unread: int) -> dict[str, Any]:
        return self._arrays.state(index, unread)

    def resume(self, to: ResumePoint) -> None:
        self.seek(to.data_pass, to.batch)
        self._arrays.resume(to)

    def identity(self) -> SourceIdentity:
        return self._arrays.identity()

    def consumed(self) -> Consumed:
        return self._arrays.consumed()

    def first_batches(self, *, has_drawn: bool) -> None:
        """They follow from the arrays and the shuffle's seed."""

    def take_up(self, seed: int, first_pass: int) -> None:
        self._arrays.take_up(seed, first_pass)

    def close(self) -> None:
        super().close()
        self._arrays.close()


class NoData(Source):
    """An endless source of empty batches, for a step that makes its own data."""

    _LAYOUT = Batch.of(()).layout

    def layouts(self, most: int) -> list[Layout]:
        return [self._LAYOUT]

    def seek(self, data_pass: int, index: int = 0) -> None:
        pass

    def read(self, budget: int | None, *, singly: bool = False) -> Chunk:
        return Chunk(self._LAYOUT, [], True, 0, self._LAYOUT.capacity)


def _on(device: str, job: Callable[[], Any]) -> Any:
    """Run a job under the `tf.device` scope that another thread was in."""
    with tf.device(device) if device else contextlib.nullcontext():
        return job()


def _is_done_within(future: Future[Any], seconds: float) -> bool:
    with contextlib.suppress(concurrent.futures.TimeoutError):
        future.exception(seconds)
    return future.done()


def discard(iterator: Iterator[Any], most: int | None, progress: Callable[[], None]) -> int:
    """Pass over batches, or over all if `most` is None, and return their number."""
    count = 0
    for _ in itertools.islice(iterator, most):
        progress()
        count += 1
    return count
