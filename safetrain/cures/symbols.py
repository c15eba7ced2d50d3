"""Python numbers that record what a function's body does with them, so that one trace can serve any value.

The body's arithmetic on them is replayed in Python for each call, with all of a float's digits. Each comparison becomes
a guard. Wherever the body would make a constant of one, the trace gets an input in its place.
"""

import contextlib
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import tensorflow as tf

from safetrain._private.intercepts import intercepted

Number = int | float

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNARY: dict[str, Callable[..., Any]] = {
    "neg": operator.neg,
    "pos": operator.pos,
    "abs": abs,
    "round": round,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "bool": bool,
}
_NEED_THE_VALUE = ("float", "int", "index", "complex", "hash", "str", "repr", "format", "reduce_ex")


class ValueNeeded(Exception):
    """The sign that a body has used a number in a way that can't be replayed."""


class _Step(NamedTuple):
    """One operation on numbers, whose operands are earlier results, by their positions, or constants."""

    function: Callable[..., Any]
    operands: Sequence["int | tuple[Number]"]
    outcome: type | bool
    """The result's type; or for a comparison, the result itself."""


class _Constant(NamedTuple):
    """One constant that the body made of a result."""

    position: int
    options: dict[str, Any]
    spec: tf.TensorSpec


class Recording:
    """The record of what one run of a body has done with the numbers that vary."""

    def __init__(self, numbers: Sequence[Number]) -> None:
        self._values: list[Any] = list(numbers)
        self._steps: list[_Step] = []
        self._constants: list[_Constant] = []
        self.symbols = [_symbol(self, position) for position in range(len(numbers))]
        self.has_failed = False
        """Whether `ValueNeeded` was raised, even if the body has caught it."""

    @property
    def specs(self) -> list[tf.TensorSpec]:
        """The specs of the constants that were made of the numbers."""
        return [constant.spec for constant in self._constants]

    def replay(self, numbers: Sequence[Number]) -> list[tf.Tensor] | None:
        """Return the constants that the body would make of other numbers; None if it might do anything else."""
        values = list(numbers)
        try:
            for function, operands, outcome in self._steps:
                values.append(function(*[values[each] if isinstance(each, int) else each[0] for each in operands]))
                if _outcome(values[-1]) is not outcome:
                    return None
            arrays = [tf.make_ndarray(tf.make_tensor_proto(values[at], **how)) for at, how, _ in self._constants]
        except (ArithmeticError, TypeError, ValueError):
            return None
        tensors = list(map(tf.constant, arrays))
        return tensors if [each.dtype for each in tensors] == [spec.dtype for spec in self.specs] else None

    @contextlib.contextmanager
    def making_constants(self, inputs: Iterator[tf.Tensor] | None) -> Iterator[None]:
        """In the block, make each constant of a symbol from its present value, or take it from `inputs`."""
        thread = threading.get_ident()

        def make(original: Callable[..., Any], value: Any, dtype: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
            if not issubclass(type(value), _Symbol) or threading.get_ident() != thread:
                return original(value, dtype, shape, *args, **kwargs)
            tensor = original(self._values[value.position], dtype, shape, *args, **kwargs)
            options = {"dtype": dtype, "shape": shape, "allow_broadcast": True}
            self._constants.append(_Constant(value.position, options, tf.TensorSpec(tensor.shape, tensor.dtype)))
            return tensor if inputs is None else next(inputs)

        def promote(original: Callable[..., Any], *dtypes: Any) -> Any:
            return original(*[each.kind if each in (_Float, _Int) else each for each in dtypes])

        with intercepted("a constant is made", make), intercepted("Keras promotes dtypes", promote):
            yield

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Return an operation's result: a symbol, or for a comparison the truth."""
        if any(isinstance(each, (np.ndarray, np.generic, complex)) for each in operands):
            self.fail()
        if not all(type(each) in (_Float, _Int, float, int, bool, type(None)) for each in operands):
            return NotImplemented
        places = [each.position if type(each) in (_Float, _Int) else (each,) for each in operands]
        result = function(*[self._values[each] if isinstance(each, int) else each[0] for each in places])
        if type(result) not in (float, int, bool):
            self.fail()
        self._steps.append(_Step(function, places, _outcome(result)))
        self._values.append(result)
        return result if type(result) is bool else _symbol(self, len(self._values) - 1)

    def fail(self) -> NoReturn:
        self.has_failed = True
        raise ValueNeeded

    def type_at(self, position: int) -> type:
        return type(self._values[position])


class _Symbol:
    """A stand-in for a number. `isinstance` takes it for one."""

    kind: type
    __array_ufunc__ = None  # so that NumPy leaves an operation to this class

    def __init__(self, recording: Recording, position: int) -> None:
        self.recording, self.position = recording, position

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def __getattr__(self, name: str) -> Any:
        if hasattr(self.kind, name):
            self.recording.fail()
        raise AttributeError(name)


class _Float(_Symbol):
    """A stand-in for a float."""

    kind = float


class _Int(_Symbol):
    """A stand-in for an int."""

    kind = int


def _symbol(recording: Recording, position: int) -> _Symbol:
    return (_Float if recording.type_at(position) is float else _Int)(recording, position)


def _outcome(result: Any) -> type | bool:
    return result if type(result) is bool else type(result)


def _define_operators() -> None:
    def define(name: str, function: Callable[..., Any], order: int = 1) -> None:
        setattr(_Symbol, f"__{name}__", lambda *operands: operands[0].recording.apply(function, *operands[::order]))

    for name in (*_ARITHMETIC, *_COMPARISONS):
        define(name, getattr(operator, name))
    for name in _ARITHMETIC:
        define(f"r{name}", getattr(operator, name), order=-1)
    for name, function in _UNARY.items():
        define(name, function)
    for name in _NEED_THE_VALUE:
        setattr(_Symbol, f"__{name}__", lambda symbol, *_: symbol.recording.fail())


_define_operators()
