"""Python numbers that change from call to call, as inputs of the graph.

The traced code gets a `Number`, which records its arithmetic as Python source. Each call evaluates that
source, so the result is Python's to the last bit. A comparison becomes a guard, and so does any use that
needs the plain value: nothing can read a `Number` without saying so.
"""

import math
import operator
import sys
import traceback
import types
from collections.abc import Callable, Collection
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from gradgauge.base.compat import example_of
from gradgauge.engines.symbols import SYMBOLIC, frozen
from gradgauge.joint.record.handlers import handled_line

PLAIN = (int, float, np.integer, np.floating)
_LONGEST_SOURCE = 800  # Python's parser takes 200 nested brackets
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_TAKE_TENSORS = {
    *(f"{side}{name}" for name in (*_ARITHMETIC, "div") for side in ("", "r", "i")),
    *COMPARISONS,
    *("multiply", "divide", "true_divide", "subtract", "remainder", "fmod", "lerp", "addcmul", "addcdiv"),
    *("clamp", "clip", "clamp_min", "clamp_max", "where", "masked_fill", "fill", "setitem"),
}
_SCALED = {"alpha": ("add", "sub"), "value": ("addcdiv", "addcmul")}
_FILLED = {"full": torch.empty, "full_like": torch.empty_like, "new_full": Tensor.new_empty}


class NumberSink(Protocol):
    is_recording: bool

    def guard(self, source: str, fixes: Collection[str] = ()) -> bool: ...

    def withdraw(self, source: str) -> None: ...

    def scalar(self, source: str, value: Any) -> Tensor: ...

    def size(self, source: str, value: Any) -> Any: ...


def _spelt(operand: Any) -> tuple[str, Any] | None:
    """Source and value, for anything that is a number."""
    kind = type(operand)
    if kind is Number:
        return operand.source, operand.value
    if kind in SYMBOLIC:
        return f"({frozen(operand)!r})", example_of(operand)
    if kind in (bool, int, float):
        return f"({operand!r})" if kind is not float or math.isfinite(
            operand
        ) else f"float('{operand}')", operand
    if issubclass(kind, np.integer | np.floating):
        return f"__import__('numpy').{kind.__name__}('{operand}')", operand
    return None


def computed(sink: NumberSink, form: str, fn: Callable[..., Any], *operands: Any) -> Any:
    """`fn` of the operands, which `form` spells. A result that is no number is guarded and given as it is."""
    spelt = list(map(_spelt, operands))
    if None in spelt:
        return NotImplemented
    sources, values = zip(*spelt, strict=True)
    names = {name for operand in operands if type(operand) is Number for name in operand.names}
    try:
        number = Number(sink, form.format(*sources), fn(*values), names)
    except Exception:  # the function may catch it, and then goes that way for these values alone
        for operand in numbers_in(operands):
            operand.fixed()
        raise
    if handled_line():  # each call must meet the error of `math.log(n)`, even if its value is not used
        sink.guard(f"({number.source}) is not None")
    is_number = isinstance(number.value, PLAIN) and type(number.value) is not bool
    return number if is_number and len(number.source) < _LONGEST_SOURCE else number.fixed()


class Number:
    """`names` are those of the changing numbers in its `source`."""

    __slots__ = ("indexed_at", "names", "sink", "source", "value")

    def __init__(self, sink: NumberSink, source: str, value: Any, names: Collection[str]) -> None:
        self.sink, self.source, self.value, self.names = sink, source, value, names
        self.indexed_at: tuple[int, int] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance` answers as for the value. The value's type is guarded."""
        return type(self.value)

    @property
    def is_unchanged(self) -> str:
        return f"repr({self.source}) == {repr(self.value)!r}"

    def fixed(self) -> Any:
        self.sink.guard(self.is_unchanged, self.names)
        self.indexed_at = None
        return self.value

    def __index__(self) -> int:
        """torch's parser calls this on a list of sizes only to check its type. See `_as_size`."""
        index, frame = operator.index(self.value), sys._getframe(1)
        if self.sink.guard(self.is_unchanged, self.names):
            self.indexed_at = id(frame), frame.f_lasti
        return index

    def __getattr__(self, name: str) -> Any:
        if name == "item" and isinstance(self.value, np.generic):
            return lambda: computed(self.sink, "{}.item()", lambda value: value.item(), self)
        getattr(self.value, name)  # asking for what no number has says nothing about this one
        return getattr(self.fixed(), name)

    def __deepcopy__(self, memo: Any) -> "Number":
        return self

    def __bool__(self) -> bool:
        return self != 0

    def __round__(self, *digits: Any) -> Any:
        return computed(self.sink, "round({}, {})" if digits else "round({})", round, self, *digits)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not options and vars(np).get(ufunc.__name__) == ufunc:
            form = f"__import__('numpy').{ufunc.__name__}({', '.join(['{}'] * len(operands))})"
            if (made := computed(self.sink, form, ufunc, *operands)) is not NotImplemented:
                return made
        return getattr(ufunc, method)(*_replaced(operands, Number.fixed), **options)

    @classmethod
    def __torch_function__(cls, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_with_numbers(func, args, kwargs or {}, lambda func, args, kwargs: func(*args, **kwargs))


def _symbolic(form: str, fn: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        made = computed(self.sink, form, fn, *operands)
        if made is not NotImplemented or isinstance(others[0], Tensor):
            return made
        if others[0] is None or type(others[0]) is str:  # no number equals these, whatever its value
            return NotImplemented
        return fn(*_replaced(operands, Number.fixed))

    return method


def _plain(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: fn(self.fixed(), *others)


for _name, _sign in {**_ARITHMETIC, **COMPARISONS}.items():
    setattr(Number, f"__{_name}__", _symbolic(f"({{}} {_sign} {{}})", getattr(operator, _name)))
for _name, _sign in _ARITHMETIC.items():
    setattr(Number, f"__r{_name}__", _symbolic(f"({{}} {_sign} {{}})", getattr(operator, _name), True))
for _name, _form in {"neg": "(-{})", "pos": "(+{})", "abs": "abs({})"}.items():
    setattr(Number, f"__{_name}__", _symbolic(_form, getattr(operator, _name)))
for _rounding in (math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_rounding.__name__}__", _symbolic(f"math.{_rounding.__name__}({{}})", _rounding))
for _read in (float, int, complex, hash, repr, str, format):
    setattr(Number, f"__{_read.__name__}__", _plain(_read))


def _replaced(argument: Any, change: Callable[[Number], Any]) -> Any:
    kind = type(argument)
    if kind in (list, tuple):
        return kind(_replaced(part, change) for part in argument)
    if kind is slice:
        return slice(*_replaced((argument.start, argument.stop, argument.step), change))
    if kind is dict:
        return {name: _replaced(part, change) for name, part in argument.items()}
    return change(argument) if kind is Number else argument


def numbers_in(argument: Any) -> list[Number]:
    found: list[Number] = []
    _replaced(argument, found.append)
    return found


def scaled_first(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """`alpha` and `value` take no tensor, so one that is given there is multiplied in beforehand."""
    for key, ops in _SCALED.items():
        if isinstance(kwargs.get(key), Tensor) and name.rstrip("_") in ops and len(args) > 1:
            rest = {other: value for other, value in kwargs.items() if other != key}
            return (args[0], args[1] * kwargs[key], *args[2:]), rest
    return args, kwargs


def _as_tensor(number: Number, dtype: torch.dtype, device: Any) -> Tensor:
    return number.sink.scalar(number.source, number.value).to(device, dtype, copy=True)


def _as_size(number: Number) -> Any:
    if any(
        number.indexed_at == (id(frame), frame.f_lasti) for frame, _ in traceback.walk_stack(sys._getframe())
    ):
        number.indexed_at = None
        number.sink.withdraw(number.is_unchanged)  # it came from the very call that now gets the number
    size = (
        number.sink.size(number.source, number.value) if isinstance(number.value, int | np.integer) else None
    )
    return number.fixed() if size is None else size


def call_with_numbers(func: Any, args: Any, kwargs: dict[str, Any], call: Callable[..., Any]) -> Any:
    """Give a torch function each `Number` as a tensor where that means the same, or as a size or a value."""
    name = getattr(func, "__name__", "")
    stem, examples = name.strip("_"), _replaced((args, kwargs), lambda number: number.value)
    if not numbers_in((args, kwargs))[0].sink.is_recording:  # it outlived its trace
        return call(func, *examples)
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    if stem in ("where", "masked_fill"):
        tensors = [x for x in tensors if x.dtype != torch.bool]
    if stem in _TAKE_TENSORS and tensors and not (stem == "setitem" and numbers_in(args[1])):
        like = tensors[0]

        def operand(number: Number) -> Tensor:
            dtype = torch.result_type(like, number.value)
            computes_wider = like.dim() and dtype in (torch.float16, torch.bfloat16)
            scales = computes_wider and stem.endswith(("mul", "div"))
            return _as_tensor(number, torch.float32 if scales else dtype, like.device)

        return call(func, *scaled_first(name, *_replaced((args, kwargs), operand)))
    if name in _FILLED and type(args[-1]) is Number and len(numbers_in((args, kwargs))) == 1:
        dtype = func(*examples[0], **examples[1]).dtype
        empty = _FILLED[name](*args[:-1], **{**kwargs, "dtype": dtype})  # type: ignore[operator]
        if not empty.requires_grad:
            return empty.copy_(_as_tensor(args[-1], dtype, empty.device))
    if name in ("tensor", "as_tensor", "scalar_tensor", "new_tensor") and type(args[-1]) is Number:
        like = func(*examples[0], **examples[1])
        return _as_tensor(args[-1], like.dtype, like.device).requires_grad_(like.requires_grad)
    if isinstance(func, types.FunctionType) and func.__module__ == "torch.nn.functional":
        return func(*args, **kwargs)  # the ops that it calls see the numbers in turn
    return call(func, *_replaced((args, kwargs), _as_size))
