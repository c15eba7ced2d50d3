"""Why a run would not resume to the very weights that it would have reached."""

import random

from safetrain._private import graphs
from safetrain.messages import warn
from safetrain.resume.run import Run


def warn_inexact(reason: str) -> None:
    warn(f"This fit can be resumed, but not exactly: {reason}.")


def obstacles(run: Run) -> list[str]:
    """Return what shows in the traced steps and the data, each as the end of a sentence with its fix."""
    ops = (op for runner in run.active for trace in runner.traces for op in graphs.all_ops(trace.function.graph))
    reasons = [feed.source.why_inexact() for feed in run.feeds]
    if drawing := next(filter(graphs.draws_statefully, ops), None):
        reasons.append(
            f"its step draws with the stateful op {drawing.type}, whose state no checkpoint can hold. "
            "Draw with keras.random or a tf.random.Generator"
        )
    if run.runner.eager_reason:
        tracked = run.runners.track.values()
        for name, generator in run.runners.read_by_step().generators.items():
            if not any(generator is item or (item is random and type(generator) is random.Random) for item in tracked):
                reasons.append(f"its step draws from `{name}`. Put that generator in `track`")
    return list(dict.fromkeys(filter(None, reasons)))
