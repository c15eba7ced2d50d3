"""SafeTrainer: arguments in, History out."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar, cast

import keras

from safetrain import activity, arguments, costs, metal
from safetrain._private import editions, keras_methods
from safetrain._private.editions.behaviour import Keras2Arguments
from safetrain.data import nests
from safetrain.data.buckets import Padder, check_buckets
from safetrain.data.feed import Feed
from safetrain.data.inputs import Batching, open_feed
from safetrain.data.layout import Layout
from safetrain.data.shielding import shielded
from safetrain.data.weights import ClassWeights
from safetrain.loop import fit_arguments, own_methods
from safetrain.loop.blocks import first_layouts
from safetrain.loop.callback_list import callback_list
from safetrain.loop.callback_model import model_for_callbacks
from safetrain.loop.evaluate import evaluate
from safetrain.loop.fit_arguments import FitArguments, HeldOut
from safetrain.loop.fit_setup import open_fit
from safetrain.loop.outputs import Destination
from safetrain.loop.predict import Prediction, as_result, inputs_in_batches, predict_in_batches
from safetrain.loop.status import LoopStatus
from safetrain.loop.validation import OwnEvaluate
from safetrain.memory import MemoryGuard, Size
from safetrain.memory.guard import watching
from safetrain.messages import warn
from safetrain.report import Report
from safetrain.resume.ledger import Ledger, Turn
from safetrain.resume.series import checkpoint_options
from safetrain.state.checkpoints import check_objects
from safetrain.state.snapshots import Snapshot, Snapshots
from safetrain.steps.runner import Runner
from safetrain.steps.runners import Runners
from safetrain.tracing.options import Options
from safetrain.tracing.plans import Plan
from safetrain.watching.progress import Progress
from safetrain.watching.stalls import Stalls

Method = TypeVar("Method", bound=Callable[..., Any])


def _through_the_models_own(ours: Method) -> Method:
    """Have a trainer's method call the model's, where a subclass or a library has replaced Keras's."""

    @functools.wraps(ours)
    def call(trainer: "SafeTrainer", *args: Any, **kwargs: Any) -> Any:
        model = trainer._runners.model_behind(name := ours.__name__)
        if redirect := own_methods.awaited(model, name):
            return redirect(*args, **kwargs)
        if own_methods.is_due(model, name):
            return trainer._call_own(name, args, kwargs)
        return trainer._call_ours(ours, *args, **kwargs)

    return cast(Method, call)


class SafeTrainer:
    """A trainer of a compiled Keras model, or of the body of a hand-written loop, in flat memory and blocks of steps.

        history = SafeTrainer(model).fit(x, y, epochs=10)
        history = SafeTrainer(model, train_step=train_step).fit(x, y, epochs=10)

    Args:
        model: A Keras model; optional beside a `train_step`.
        train_step: A function of one batch that trains, and returns None, a scalar or a dict of scalars.
        eval_step: The same for validation and `evaluate`.
        track: State beyond what the steps use, for checkpoints and snapshots: variables, models, NumPy generators,
            and objects with `get_state()` and `set_state(state)`.
        jit: Whether to compile with XLA. "auto" does so only where it is faster and gives the same result.
        rewrite: Whether to trace cheaper forms of Keras's large layers, which give its result up to rounding.
        run_eagerly: Don't trace: slower, but the step may be any Python.
        max_traces: The cap on a step's traces, and on the shapes that XLA compiles for it.
        buckets: Lengths to which a varying axis 1 is padded with zeros. This changes an unmasked model's result.
        memory_limit: A size such as "8GiB" or "80%", which is strict; "auto", which stops only a run that is about
            to exhaust the machine; or None.
        checkpoint_dir: Where to save the run, and where to resume it from.
        checkpoint_every: "epoch", a number of steps, or a time such as "10min".
        resume: "anyway" goes on from the checkpoint although the run has changed. False starts afresh: it replaces this
            run's checkpoints, and moves another run's aside.
        seed: Seeds the shuffle and a PyDataset's worker processes. Unset, `keras.utils.set_random_seed` fixes it.
        micro_batch_size: The most rows of a batch that run at once; the optimizer still steps once a batch. "auto"
            splits only a batch that doesn't fit, and only where that changes no result. None never splits.
    """

    def __init__(
        self,
        model: Any = None,
        *,
        train_step: Callable[..., Any] | None = None,
        eval_step: Callable[..., Any] | None = None,
        track: Any = (),
        jit: bool | Literal["auto"] = "auto",
        run_eagerly: bool = False,
        max_traces: int = 8,
        buckets: Sequence[int] | None = None,
        memory_limit: Size | None = "auto",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | str = "epoch",
        resume: bool | Literal["anyway"] = True,
        seed: int | None = None,
        micro_batch_size: int | Literal["auto"] | None = "auto",
        rewrite: bool = True,
    ) -> None:
        if not (isinstance(jit, bool) or jit == "auto"):
            raise ValueError(f'`jit` must be "auto", True or False, but is {jit!r}.')
        if jit is True and run_eagerly:
            raise ValueError("`jit=True` compiles the step and `run_eagerly=True` doesn't even trace it. Drop one.")
        if not isinstance(rewrite, bool):
            raise ValueError(f"`rewrite` must be True or False, but is {rewrite!r}.")
        lengths = None if buckets is None else check_buckets(buckets)
        options = Options(
            jit,
            bool(run_eagerly),
            arguments.count("max_traces", max_traces),
            lengths,
            checkpoint_dir is not None,
            micro_batch_size=arguments.micro_batch_size(micro_batch_size),
            rewrite=rewrite,
        )
        self._guard = MemoryGuard(memory_limit)
        self._runners = Runners(model, train_step, eval_step, track, options, self._guard)
        self._report: Report | None = None
        self._seed = None if seed is None else arguments.shuffle_seed(seed)
        self._ledger = Ledger(saving := checkpoint_options(checkpoint_dir, checkpoint_every, resume))
        if saving.directory:
            check_objects(self._runners.track)
        elif not saving.schedule.due_after_epoch:
            message = f"checkpoint_every={checkpoint_every!r} saves nothing without a `checkpoint_dir`. Pass one."
            warn(message)
        self._snapshots = Snapshots()
        self._padder = Padder(lengths) if lengths else None
        self._keras_2_arguments = Keras2Arguments()
        metal.check_once()

    @property
    def model(self) -> Any:
        return self._runners.model

    @property
    def plan(self) -> Plan | None:
        """How the training step runs and why; None before the first `fit`."""
        return self._runners.plan

    @property
    def report(self) -> Report | None:
        """Where the last call's time went, and its peak memory; None before the first."""
        return self._report

    @property
    def trace_count(self) -> int:
        """How often the training step has been traced."""
        return self._runners.trace_count

    @_through_the_models_own
    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool | str = arguments.SHUFFLE_BY_DEFAULT,
        class_weight: dict[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
        drop_remainder: bool = False,
    ) -> keras.callbacks.History:
        """Train as `keras.Model.fit` does. `drop_remainder` skips the short last batch of arrays.

        Raises:
            MemoryLimitError: At the memory limit, after saving a checkpoint.
            CheckpointError: If `checkpoint_dir` holds another run's checkpoint.
        """
        runner = self._runners.train("`fit`")
        rules, span = runner.batch_rules, fit_arguments.epoch_range(initial_epoch, epochs)
        frequency = fit_arguments.validation_frequency(validation_freq)
        data, held_out = shielded(rules.data(x, y, sample_weight), callbacks, self._guard.require), None
        how = rules.batching(
            arguments.optional_count("batch_size", batch_size),
            rules.step_cap("steps_per_epoch", steps_per_epoch),
            training=True,
            shuffle=arguments.shuffle(shuffle),
            shuffle_was_passed=shuffle is not arguments.SHUFFLE_BY_DEFAULT,
            drop_remainder=bool(drop_remainder),
            class_weight=class_weight,
            loading=self._keras_2_arguments.loading,
            epochs=len(span),
        )
        if validation_data is not None or validation_split:
            tester = self._runners.test("Validation")
            held_how = tester.batch_rules.batching(
                arguments.optional_count("validation_batch_size", validation_batch_size) or how.batch_size,
                tester.batch_rules.step_cap("validation_steps", validation_steps),
                loading=how.loading,
            )
            if validation_data is None:
                data, held = fit_arguments.split_off(data, validation_split)
                validation_data, first_row = (x, y, sample_weight), held.rows.start
            else:
                held, first_row = tester.batch_rules.validation_data(validation_data), 0
                held = shielded(held, callbacks, self._guard.require)
            own = OwnEvaluate.of(tester.model, validation_data, first_row, held_how, self._in_place_of_keras())
            held_out = HeldOut(tester, held, held_how, frequency, own)
        return self._fit(FitArguments(runner, data, how, span, held_out, callbacks, verbose, self._seed))

    @_through_the_models_own
    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Return the loss and the metrics, as `keras.Model.evaluate` does."""
        if kwargs:
            raise ValueError(f"Arguments not recognized: {sorted(kwargs)}. `evaluate` takes those of Keras's.")
        runner = self._runners.test("`evaluate`")
        host = model_for_callbacks(self._runners, callbacks)
        data, how = (
            runner.batch_rules.data(x, y, sample_weight),
            self._one_pass_batching(runner, batch_size, steps),
        )
        with self._one_pass("evaluate", runner, data, how) as (feed, layouts, _):
            hooks = callback_list(callbacks, host, runner.workers, verbose=verbose, epochs=1, steps=feed.steps)
            logs = evaluate(host, runner, feed, hooks, lambda: runner.prepare(layouts, feed.steps), self._guard.check)
        return logs if return_dict else runner.in_order(logs)

    @_through_the_models_own
    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Any = None,
        *,
        out: Any = None,
    ) -> Any:
        """Return the model's outputs, as `keras.Model.predict` does.

        With `out`, they are written to that array, or nest of arrays, which is returned. It may be anything that takes
        slices, such as a memory map or an array of h5py or zarr.
        """
        return self._predict(x, batch_size, verbose, steps, callbacks, out=out)

    def iter_predict(self, x: Any, batch_size: int | None = None, steps: int | None = None) -> Iterator[Any]:
        """Yield the model's outputs in order, a batch at a time, and keep none.

        If the model has a `predict` of its own, that is called on each batch.
        """
        runner, self._keras_2_arguments = self._runners.predict("iter_predict"), Keras2Arguments()
        data, how = runner.batch_rules.data(x), self._one_pass_batching(runner, batch_size, steps)
        if own_methods.is_due(self.model, "predict"):
            return self._own_predictions(data, dataclasses.replace(how, buckets=None, sharing=None))
        return self._predictions(runner, data, how)

    @_through_the_models_own
    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: dict[int, float] | None = None,
        return_dict: bool = False,
    ) -> Any:
        """Take one training step, and return its logs."""
        runner = self._runners.train("`train_on_batch`")
        if class_weight is not None:
            x, y, sample_weight = ClassWeights(class_weight, runner.batch_rules.behaviour).add_to((x, y, sample_weight))
        with runner.as_compiled():
            return self._on_batch(runner, x, y, sample_weight, return_dict)

    @_through_the_models_own
    def test_on_batch(self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False) -> Any:
        """Return the logs for one batch."""
        return self._on_batch(self._runners.test("`test_on_batch`"), x, y, sample_weight, return_dict)

    @_through_the_models_own
    def predict_on_batch(self, x: Any) -> Any:
        """Return the model's outputs for one batch."""
        runner = self._runners.predict("predict_on_batch")
        self._guard.check()
        return nests.map_leaves(as_result, runner.run_alone(runner.batch_rules.chunk((x,), self._padder)))

    def snapshot(self) -> Snapshot:
        """Return all tracked state as picklable arrays: weights, optimizers, seeds, metrics and `track`."""
        return self._snapshots.take(self._runners.tracked())

    def restore(self, snapshot: Snapshot) -> None:
        """Put a snapshot back in place, keeping the traces. Variables made since go back to their initial values."""
        self._snapshots.restore(self._runners.tracked(), snapshot)

    def close(self) -> None:
        """Free the traces and the programs. Using the trainer again makes new ones."""
        self._runners.close()

    def __enter__(self) -> "SafeTrainer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call_ours(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs, self._keras_2_arguments = editions.of(self.model).split_arguments(method.__name__, args, kwargs)
        with costs.Meter() as meter:
            try:
                return method(self, *args, **kwargs)
            finally:
                plan = self.plan if method.__name__ == "fit" else None
                self._report = Report.of(method.__name__, meter, plan.watcher if plan else None)

    def _in_place_of_keras(self) -> dict[str, Callable[..., Any]]:
        """Return the methods that take the place of Keras's, while one of the model's own runs."""
        ours = [name for name in keras_methods.NAMES if self._runners.model_behind(name) is not None]
        return {name: self._ours(name) for name in ours}

    def _ours(self, name: str) -> Callable[..., Any]:
        """Return one of the six methods, which doesn't call the model's own method first."""
        return functools.partial(self._call_ours, getattr(SafeTrainer, name).__wrapped__)

    def _call_own(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        methods = self._in_place_of_keras()
        if name == "fit" and "drop_remainder" in kwargs and not own_methods.names(self.model.fit, "drop_remainder"):
            methods["fit"] = functools.partial(methods["fit"], drop_remainder=kwargs.pop("drop_remainder"))
        lacks_out = name == "predict" and not own_methods.names(self.model.predict, "out")
        if lacks_out and (out := kwargs.pop("out", None)) is not None:
            # It may change what Keras's method returns, or call that twice, so only its result can go to `out`.
            to, methods["predict"] = Destination(out), functools.partial(self._call_ours, _predict_to_disk)
            return to.write_whole(own_methods.call(self.model, name, methods, *args, **kwargs)[0])
        result, reached = own_methods.call(self.model, name, methods, *args, **kwargs)
        if name == "fit" and "fit" not in reached and (self._ledger.options.directory or not reached):
            warn(
                f"{type(self.model).__name__}.fit never called Keras's `fit` on this model, so it ran without "
                "checkpoints or a memory limit. Have it call super().fit(), or pass the model that it trains."
            )
        return result

    def _fit(self, given: FitArguments) -> keras.callbacks.History:
        with self._turn(given) as turn, open_fit(given, self._runners, turn, self._guard, self._note_traced) as fit:
            fit.train()
        return getattr(fit.run.model, "history", None)

    def _turn(self, given: FitArguments) -> contextlib.AbstractContextManager[Turn]:
        return self._ledger.turn(given.runner.workers)

    def _predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Any = None,
        *,
        out: Any = None,
        on_disk: bool = False,
    ) -> Any:
        runner, to = self._runners.predict("predict"), None if out is None else Destination(out)
        data, how = runner.batch_rules.data(x), self._one_pass_batching(runner, batch_size, steps)
        with self._one_pass("predict", runner, data, how) as (feed, layouts, status):
            hooks = callback_list(callbacks, self.model, runner.workers, verbose=verbose, epochs=1, steps=feed.steps)
            prediction = Prediction(runner, feed, self._guard, to=to, on_disk=on_disk)
            status.output_bytes = prediction.nbytes
            return prediction.make(self.model, hooks, lambda: runner.prepare(layouts, feed.steps))

    def _predictions(self, runner: Runner, data: Any, how: Batching) -> Iterator[Any]:
        with self._one_pass("iter_predict", runner, data, how) as (feed, layouts, _):
            runner.prepare(layouts, feed.steps)
            yield from predict_in_batches(runner, feed, self._guard)

    def _own_predictions(self, data: Any, how: Batching) -> Iterator[Any]:
        own = self.model.predict
        takes = {name for name in ("batch_size", "verbose") if own_methods.accepts(own, name)}
        with open_feed(data, how) as feed:
            first_layouts(feed, "x")
            for x, rows in inputs_in_batches(feed):
                options = {"batch_size": rows, "verbose": 0}
                yield self._call_own("predict", (x,), {name: options[name] for name in takes})

    def _one_pass_batching(self, runner: Runner, batch_size: Any, steps: Any) -> Batching:
        rules = runner.batch_rules
        batch_size, steps = arguments.optional_count("batch_size", batch_size), rules.step_cap("steps", steps)
        return rules.batching(batch_size, steps, loading=self._keras_2_arguments.loading)

    @contextlib.contextmanager
    def _one_pass(
        self, name: str, runner: Runner, data: Any, how: Batching
    ) -> Iterator[tuple[Feed, list[Layout], LoopStatus]]:
        workers = runner.workers
        is_inner = activity.current() is not None or name == "iter_predict"  # whose caller sets the pace
        with activity.running(name), workers.watching_peers(), open_feed(data, how) as feed:
            workers.require_same(
                {"number of rows": feed.source.rows, "batch size": how.batch_size, "steps": feed.steps}
            )
            self._guard.require(feed.source.memory().for_reading, "the batches")
            may_stall = not is_inner and (feed.source.rows is None or multiprocessing.parent_process() is not None)
            progress = Progress(1, [feed])
            stalls = Stalls(progress).watching() if may_stall else contextlib.nullcontext()
            with watching(self._guard, status := LoopStatus([feed])), stalls:
                layouts, progress.has_read = first_layouts(feed, "x"), True
                yield feed, layouts, status

    def _on_batch(self, runner: Runner, x: Any, y: Any, sample_weight: Any, return_dict: bool) -> Any:
        self._guard.check()
        rules = runner.batch_rules
        chunk = rules.chunk(rules.pack(x, y, sample_weight), self._padder)
        if self._keras_2_arguments.reset_metrics:
            runner.reset_metrics()
        logs = runner.run_alone(chunk)
        return logs if return_dict else runner.in_order(logs)

    def _note_traced(self) -> None:
        if self._snapshots.in_use:
            self._snapshots.note_traced(self._runners.tracked())


@functools.wraps(SafeTrainer.predict)
def _predict_to_disk(trainer: SafeTrainer, *args: Any, **kwargs: Any) -> Any:
    return trainer._predict(*args, **kwargs, on_disk=True)
