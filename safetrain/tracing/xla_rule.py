"""The fixed rule behind `jit="auto"`: whether a traced step is safe under XLA, and whether it gains there.

It reads the graph and the device, never the clock, so that a seeded program always gets the same plan.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import tensorflow as tf

from safetrain._private import datasets, graphs
from safetrain.tracing import copying, prologue, xla_guards, xla_ops

_LOOPS = ("While", "StatelessWhile")
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv", "MaxPool", "AvgPool")
_FUSED_KERNELS = ("FusedBatchNormV3", "ResourceApplyAdam")
# Before an argmax, the graph of TensorFlow 2.18 skips these.
_MAKING_TIES = ("Ceil", "Floor", "Relu", "Relu6", "Rint", "Sign")
_GUESSED_TURNS = 10

# XLA saves the executor's cost for each op, and fuses elementwise ops; its CPU matrix products are no faster, and on
# some processors slower. Costs are in elements written. `benchmarks/speed.py` shows how well the rule does.
_COST_OF_AN_OP = 1_200
_COST_OF_COMPILING_AN_OP = 7_000_000
_LEAST_OPS_AFTER_A_PROLOGUE = 30  # the compiled rest must have this many more ops than the prologue
_LEAST_STEPS_ON_A_GPU = 3_000  # it also tunes its kernels there, at a cost that hasn't been measured
# The graph spreads a large op over the cores, so beyond so many elements, fusing it saves only a share.
_ELEMENTS_FOR_ONE_CORE = 1 << 15
_SHARE_THAT_FUSING_SAVES = 0.25
_MULTIPLIES_AN_ELEMENT = 16
_MOST_PRODUCTS_PER_SAVING = 6
# Beyond this a loop's values no longer fit a cache, and the graph, which runs loops side by side, is as fast or faster.
_MOST_ELEMENTS_IN_LOOPS = 16_000_000
# A guarded block keeps a copy of the variables, to undo a step that met a bad value.
_MOST_VARIABLE_BYTES = 128 << 20


@dataclass(frozen=True)
class XlaVerdict:
    """The rule's verdict on one trace."""

    obstacle: str | None = None
    """Why not to compile, as the end of a sentence."""
    steps_to_repay: int = 0
    prologue: frozenset[str] = frozenset()
    """The names of the ops that run on the graph, before the compiled rest."""


def judge(graph: tf.Graph, *, on_cpu: bool) -> XlaVerdict:
    """Decide whether a traced step may be compiled, and after how many steps that has paid."""
    if not on_cpu and datasets.is_serial():
        return XlaVerdict("op determinism is on, under which Keras doesn't compile either")
    ops = overhead = fusible = spread = looped = products = 0
    blocked = {op: obstacle for op in graph.get_operations() if (obstacle := _first_obstacle(op, on_cpu))}
    texts = [op for op in graph.get_operations() if op.type == "Placeholder" and op.outputs[0].dtype == tf.string]
    ahead = prologue.find([*blocked, *texts]) if on_cpu and blocked else frozenset()
    if blocked and not ahead:
        return XlaVerdict(next(iter(blocked.values())))
    for op, calls, place in _walk((op for op in graph.get_operations() if op.name not in ahead), 1, "top"):
        ops += 1
        written = calls * _elements_written(op)
        looped += written if calls > 1 else 0
        if place != "compiled":  # or compiling the step changes nothing for it
            overhead += calls * _COST_OF_AN_OP
            fusible += written
            spread += max(0, written - calls * _ELEMENTS_FOR_ONE_CORE)
            products += calls * _multiplies(op) // _MULTIPLIES_AN_ELEMENT
    if on_cpu and looped > _MOST_ELEMENTS_IN_LOOPS:
        return XlaVerdict("the step's time goes into long loops, which compiling it whole doesn't speed up on a CPU")
    if on_cpu and products > _MOST_PRODUCTS_PER_SAVING * (overhead + fusible):
        return XlaVerdict("the step's time goes into large matrix products, which XLA doesn't speed up on a CPU")
    if on_cpu and graphs.captured_bytes(graph) > _MOST_VARIABLE_BYTES:
        return XlaVerdict("XLA would need a second copy of the model's large variables")
    saving = overhead + fusible - (1 - _SHARE_THAT_FUSING_SAVES) * spread
    if ahead and ops < len(ahead) + _LEAST_OPS_AFTER_A_PROLOGUE:
        return XlaVerdict(next(iter(blocked.values())))
    steps = math.ceil(_COST_OF_COMPILING_AN_OP * ops / max(1, saving))
    return XlaVerdict(None, steps if on_cpu else max(steps, _LEAST_STEPS_ON_A_GPU), ahead)


def is_ruinous_on_a_cpu(graph: tf.Graph) -> bool:
    """Tell whether XLA is known to make a step several times slower, as it does a convolution's gradient."""
    return any(
        op.type.startswith(_CONVOLUTIONS) and "Backprop" in op.type
        for op in graphs.all_ops(graph, graphs.is_control_flow)
    )


def _first_obstacle(op: tf.Operation, on_cpu: bool) -> str | None:
    """Return what keeps an op, or any inside it, from XLA."""
    found = (_obstacle(each, place, on_cpu) for each, _, place in _walk([op], 1, "top") if place != "compiled")
    return next(filter(None, found), None)


def _walk(ops: Iterable[tf.Operation], calls: int, place: str) -> Iterator[tuple[tf.Operation, int, str]]:
    """Yield each op, how often a step runs it, and whether it is on top, nested, or compiled by the user anyway."""
    for op in ops:
        yield op, calls, place
        if op.type.endswith(("While", "If", "PartitionedCall")):
            inside = "compiled" if place == "compiled" or graphs.is_compiled_call(op) else "nested"
            for inner in graphs.inner_graphs(op):
                yield from _walk(
                    inner.get_operations(),
                    calls * ((graphs.most_turns(op) or _GUESSED_TURNS) if op.type in _LOOPS else 1),
                    inside,
                )


def _obstacle(op: tf.Operation, place: str, on_cpu: bool) -> str | None:
    """Return what keeps one op from XLA, as the end of a sentence."""
    if op.type.startswith(_CONVOLUTIONS):
        return "XLA's convolutions are slow on a CPU" if on_cpu else None
    if op.type in _FUSED_KERNELS:
        return "the step has large layers, whose fused kernels are fastest there"
    if any(output.dtype in (tf.float16, tf.bfloat16) for output in op.outputs) and on_cpu:
        return "XLA rounds half precision differently"
    if xla_guards.is_swappable(op):
        return None
    if "Random" in op.type and op.type not in xla_ops.ALLOWED:
        return f"XLA would draw other random numbers in {op.type}"
    if graphs.is_differentiated_call(op):
        return "XLA may compile anew on each step for the gradient of a nested tf.function"
    if op.type in ("Assert", "CheckNumerics", "CheckNumericsV2"):
        return "XLA would skip the step's tf.debugging checks"
    if op.type in ("StridedSlice", "Slice") and not all(map(_is_constant, op.inputs[1:])):
        return "XLA would hide an index out of range in a slice"
    if op.type in _LOOPS and graphs.most_turns(op) is None:
        return "the step has a loop of unknown length"
    if op.type == "TopKV2" and not op.get_attr("sorted"):
        return "XLA would give an unsorted top_k in another order"
    if op.type in ("ArgMax", "ArgMin") and copying.origin(op.inputs[0]).op.type in _MAKING_TIES:
        return f"XLA would break ties differently in {op.type}"
    if place == "top" and not all(map(_is_constant, xla_ops.shaping_inputs(op))):
        return f"the shape of a {op.type} depends on the data"
    if op.type == "EmptyTensorList" and not _serves_loops_alone(op.outputs[0]):
        return "XLA would hide the true length of a list that grows"
    if op.type not in xla_ops.ALLOWED:
        return f"{op.type} isn't known to give the same result under XLA"
    untested = xla_ops.dtypes_of(op) - xla_ops.ALLOWED[op.type]
    return f"{op.type} on {min(untested)} isn't known to give the same result under XLA" if untested else None


def _serves_loops_alone(stack: tf.Tensor) -> bool:
    """Tell whether a list only passes from loop to loop, as those do that keep a loop's values for its gradient."""
    return all(
        op.type == "ZerosLike"
        or (op.type in _LOOPS and _serves_loops_alone(op.outputs[[each is stack for each in op.inputs].index(True)]))
        or (op.type == "Identity" and _serves_loops_alone(op.outputs[0]))
        or (op.type == "TensorListPushBack" and stack is op.inputs[1])  # an inner loop's, kept for an outer one
        for op in stack.consumers()
    )


def _is_constant(tensor: tf.Tensor) -> bool:
    """Tell whether a tensor follows from constants and shapes alone."""
    pending, seen = [tensor.op], set()
    while pending:
        op = pending.pop()
        if op in seen or op.type in ("Const", "Shape", "ShapeN", "Size", "Rank", "VariableShape"):
            continue
        if not op.inputs or op.op_def.is_stateful:
            return False
        seen.add(op)
        pending += [source.op for source in op.inputs]
    return True


def _elements_written(op: tf.Operation) -> int:
    shares_memory = op.type in ("Const", "Identity", "IdentityN", "Placeholder", "ReadVariableOp", "Reshape", *_LOOPS)
    return 0 if shares_memory or _multiplies(op) else sum(map(_elements, op.outputs))


def _multiplies(op: tf.Operation) -> int:
    """Return an op's multiplications: m × k × n for an m × k by k × n product, and 0 for any other op."""
    if "MatMul" not in op.type and op.type != "Einsum":
        return 0
    return math.isqrt(math.prod(map(_elements, [*op.inputs, *op.outputs])))


def _elements(tensor: tf.Tensor) -> int:
    return math.prod(size or 1 for size in tensor.shape) if tensor.shape.rank else 1
