"""Each op that jit="auto" compiles gives the plain graph's result on bad values, or trips a guard."""

import collections
import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf

from safetrain._private import graphs
from safetrain.tracing import xla_guards, xla_ops
from safetrain.tracing.xla_copy import copy_graph
from safetrain.tracing.xla_guards import Guards
from tests.tracing.op_cases import CASES, EVERY

CLEAN = 8
# Where terms may cancel, rounding is measured against the largest input.
CANCELLING = {"Cumsum", "EmptyTensorList", "Mean", "SoftmaxCrossEntropyWithLogits", "Sum", "TanhGrad"}
BAD_INDICES = [-1, 4, 5, -4, -5, 2**31 - 1, -(2**31)]


def awkward_values(dtype):
    """Return the worst values, and then some more."""
    if dtype == "bool":
        return [False, True], []
    if dtype.startswith("float"):
        info = np.finfo(dtype)
        sizes = [2 * info.max**0.5, info.tiny, 1e-10, 0.5, 1, 2.5, 6, 100, 128, 256, 2**16, 2**31, 2**32, 2**63, 2**64]
        worst = [np.nan, np.inf, -np.inf, info.max, info.min, info.tiny / 8, -info.tiny / 8, 0.0, -0.0]
        return worst, [sign * float(size) for size in sizes for sign in (1, -1)]
    info = np.iinfo(dtype)
    small = [value for value in (-65, -2, -1, 0, 1, 2, 63, 64, 300) if info.min <= value <= info.max]
    return [info.min, info.max, info.bits, *small], [info.min + 1, info.max - 1, info.max // 2 + 1, info.bits - 1]


@functools.cache
def samples(dtype):
    """Return stacks of `a`, `b` and `i`. The first few are clean, and each of the others is spoiled in one way."""
    rng, (worst, others) = np.random.default_rng(0), awkward_values(dtype)
    values, stacks = np.array([*worst, *others], dtype), []

    def clean():
        numbers = rng.uniform(0.1, 2, (2, 4, 4)) if dtype.startswith("float") else rng.integers(4, size=(2, 4, 4)) | 1
        stacks.append(
            (*(numbers > 1 if dtype == "bool" else numbers).astype(dtype), rng.integers(4, size=4, dtype="i"))
        )
        return stacks[-1]

    for _ in range(CLEAN):
        clean()
    for pair in itertools.product(values[: len(worst)], repeat=2):
        (a, b, _), (row, column) = clean(), rng.integers(4, size=2)
        a[row, column], b[row, column] = pair
        clean()[0][row, rng.permutation(4)[:2]] = pair
    for value, matrix in itertools.product(values, (0, 1)):
        clean()[matrix][tuple(rng.integers(4, size=2))] = value
        clean()[matrix][rng.integers(4)] = value
    for value, first in itertools.product(values, range(0, len(values), 16)):  # every pair, 16 at a time
        a, b, _ = clean()
        a[:], b[:] = value, np.resize(values[::-1][first : first + 16], (4, 4))
    for index, place in itertools.product(BAD_INDICES, range(4)):
        clean()[2][place] = index
    return tuple(map(np.stack, zip(*stacks)))


@functools.cache
def traced(case, dtype):
    def body(a, b, i):
        return [tf.identity(each) for each in tf.nest.flatten(case.body(a, b, i))]

    specs = [tf.TensorSpec(stack.shape[1:], stack.dtype) for stack in samples(dtype)]
    return tf.function(body, autograph=False).get_concrete_function(*specs)


def on_each(function, stacks, *, xla):
    """Call a function on each sample. Its many outputs travel as one tensor for each dtype, which is far quicker."""
    traced_outputs = []

    @tf.function(jit_compile=xla, autograph=False)
    def packed(*sample):
        traced_outputs[:] = [function(*sample)]
        by_dtype = collections.defaultdict(list)
        for output in tf.nest.flatten(traced_outputs):
            by_dtype[output.dtype.name].append(tf.reshape(output, [-1]))
        return {dtype: tf.concat(outputs, 0) for dtype, outputs in by_dtype.items()}

    call = packed.get_concrete_function(*[stack[0] for stack in stacks])
    rows = [graphs.call_flat(call, list(map(graphs.adopt, sample))) for sample in zip(*stacks)]
    left = {dtype: np.stack([row[dtype].numpy() for row in rows]) for dtype in rows[0]}

    def unpack(output):
        taken, left[output.dtype.name] = np.hsplit(left[output.dtype.name], [output.shape.num_elements()])
        return taken

    return tf.nest.map_structure(unpack, traced_outputs[0])


def disagreements(cases, dtype):
    functions, stacks = [traced(case, dtype) for case in cases], samples(dtype)

    def under_xla(*sample):
        return [copy_graph(each.graph, [*sample, *each.captured_inputs], Guards.ALL) for each in functions]

    def on_the_graph(sound, *sample):
        """Where a guard has tripped the graph may raise, so that case gets a clean sample."""
        return [
            function(*[tf.where(trusted, given, stack[0]) for given, stack in zip(sample, stacks)])
            for function, trusted in zip(functions, tf.unstack(sound))
        ]

    outputs, flags = zip(*on_each(under_xla, stacks, xla=True))
    # A NaN may be a mark that stands for any value, so what drops one must also agree with the graph on a number.
    marked = np.flatnonzero(np.isnan(stacks[:2]).any(axis=(0, 2, 3)))
    rows = np.r_[: len(stacks[0]), marked]
    a, b, i = (np.r_[stack, np.nan_to_num(stack[marked], nan=1.5, posinf=np.inf, neginf=-np.inf)] for stack in stacks)
    expected = on_each(on_the_graph, (np.hstack(flags)[rows], a, b, i), xla=False)
    largest = np.nan_to_num(np.abs(np.c_[a, b].astype(float)), posinf=0).max(axis=(1, 2))[:, None]
    for case, flag, got, wanted in zip(cases, flags, outputs, expected):
        name = case.ops or f"the case on line {case.body.__code__.co_firstlineno}"
        if not flag[:CLEAN].all():
            yield f"{name} trips on clean values"
        for ours, theirs in zip(got, wanted, strict=True):
            ours = ours[rows]
            wrong = differs(ours, theirs, largest if CANCELLING & set(case.ops.split()) else 1) & flag[rows]
            if ours.dtype.kind == "f":
                wrong[CLEAN:] &= ~is_excused(ours, theirs)[CLEAN:]
            for at in np.flatnonzero(wrong.any(1))[:1]:
                yield f"{name} gives {ours[at]}, not {theirs[at]}, for\n{a[at]}\n{b[at]}\n{i[at]}"


def is_excused(ours, theirs):
    """A NaN trips whatever it reaches. An infinity may serve as a mask, so the graph's value must be vast too."""
    is_vast = [~xla_guards.ordinary(tf.constant(values)).numpy() for values in (ours, theirs)]
    return np.isnan(ours) | (is_vast[0] & is_vast[1] & (np.sign(ours) == np.sign(theirs)))


def differs(ours, theirs, scale):
    if ours.dtype.kind != "f":
        return ours != theirs
    rounding = np.finfo(ours.dtype).eps ** 0.6
    with np.errstate(all="ignore"):
        is_close = np.abs(ours - theirs) <= rounding * np.maximum(np.abs(ours), scale)
    return ~(is_close | (ours == theirs) | (np.isnan(ours) & np.isnan(theirs)))


@pytest.mark.parametrize("dtype", EVERY)
def test_each_op_gives_the_graphs_result_or_trips_a_guard(dtype):
    found = list(disagreements([case for case in CASES if dtype in case.dtypes], dtype))
    assert not found, "\n".join(found)


def test_the_comparison_notices_a_missing_guard(monkeypatch):
    monkeypatch.setattr(xla_guards, "_gives_the_same", lambda *_: [])
    (found,) = disagreements([case for case in CASES if case.ops == "LeftShift"], "uint8")
    assert found.startswith("LeftShift gives")


def test_each_listed_op_has_a_case_for_each_of_its_dtypes():
    tested = collections.defaultdict(set)
    for case in CASES:
        for dtype in case.dtypes:
            ops = [op for op in graphs.all_ops(traced(case, dtype).graph) if op.type in case.ops.split()]
            assert {op.type for op in ops} == set(case.ops.split())
            for op in ops:
                tested[op.type] |= xla_ops.dtypes_of(op) if op.type in xla_ops.ALLOWED else set()
    assert set(xla_ops.ALLOWED) - set(tested) == set()
    assert {op: dtypes - tested[op] for op, dtypes in xla_ops.ALLOWED.items() if dtypes - tested[op]} == {}
