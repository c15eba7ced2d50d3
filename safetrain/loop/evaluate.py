"""Evaluation, on its own or as a fit's validation."""

from collections.abc import Callable
from typing import Any

from keras.callbacks import CallbackList

from safetrain.data.feed import Feed
from safetrain.loop.batch_hooks import BatchHooks
from safetrain.loop.blocks import run_blocks
from safetrain.steps.base import Logs
from safetrain.steps.runner import Runner


def evaluate(
    model: Any,
    runner: Runner,
    feed: Feed,
    callbacks: CallbackList,
    prepare: Callable[[], None],
    halt: Callable[[], Any],
) -> Logs:
    """Run one pass. `prepare` is called once the callbacks have begun; a true `halt()` ends it between blocks."""
    model.stop_evaluating = False
    runner.begin_call()
    callbacks.on_test_begin()
    prepare()
    runner.reset_metrics()
    feed.begin_epoch()
    logs: Logs = {}
    for block in run_blocks(feed, runner, BatchHooks(callbacks, "test"), stopped=lambda: model.stop_evaluating):
        logs = block.logs
        if halt():
            break
    feed.end_epoch()
    logs = runner.plain(runner.final_logs(logs))
    callbacks.on_test_end(logs)
    return logs
