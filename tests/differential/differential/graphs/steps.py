"""The steps by which a web grows. Each takes a value, and raises `Unfit` if it cannot use it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..compare import RELATIVE_ERROR
from ..draw import i64, peak
from ..dtypes import BOOL, F16, F32, F64, I32, I64, U8, Array, code, is_float
from ..operators.layout import regrouped
from ..operators.reductions import softmax
from .web import Value, Web, require

Function = Callable[..., Any]

# None of these is steeper than 1, so none adds to a drift.
GENTLE: dict[str, Function] = {
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sin": np.sin,
    "Relu": lambda x: np.maximum(x, 0),
}
JUMPING: dict[str, Function] = {"Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Sign": np.sign}
COMPARISONS: dict[str, Function] = {"Equal": np.equal, "Less": np.less, "GreaterOrEqual": np.greater_equal}
LOGIC: dict[str, Function] = {"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor}


def is_number(x: Value) -> bool:
    return x.dtype not in (BOOL, U8)


def own_error(x: Value, magnitude: float) -> float:
    return RELATIVE_ERROR[x.dtype] * magnitude if is_float(x.dtype) else 0


def unary(web: Web, x: Value) -> None:
    require(is_number(x))
    operator = web.case.pick("Neg", "Abs", *([*GENTLE, *JUMPING, "Sqrt"] if is_float(x.dtype) else []))
    if operator in GENTLE:
        web.compute(operator, [x], GENTLE[operator](x.wide), x.drift + own_error(x, 0.1))
    elif operator in ("Neg", "Abs"):
        web.move(operator, [x], -x.array if operator == "Neg" else np.abs(x.array))
    else:
        require(not x.drift)
        web.compute(operator, [x], JUMPING.get(operator, np.sqrt)(x.wide), 0)


def arithmetic(web: Web, x: Value) -> None:
    require(is_number(x))
    a, b = web.case.shuffled([x, web.partner(x)])
    operator = web.case.pick("Add", "Sub", "Mul", "Mul", "Div", "Div", "Max", "Min", "Mod")
    if operator in ("Add", "Sub"):
        web.compute(
            operator, [a, b], a.wide + b.wide if operator == "Add" else a.wide - b.wide, a.drift + b.drift
        )
    elif operator == "Mul":
        web.compute(operator, [a, b], a.wide * b.wide, a.drift * peak(b.array) + b.drift * peak(a.array))
    elif operator in ("Max", "Min"):
        web.move(operator, [a, b], (np.maximum if operator == "Max" else np.minimum)(a.array, b.array))
    else:
        least = float(np.abs(b.wide).min(initial=1))
        require(least > 0.05 and not b.drift)
        if operator == "Mod":
            require(not is_float(x.dtype))
            fmod = web.case.pick(None, 1)
            web.compute(operator, [a, b], (np.fmod if fmod else np.mod)(a.array, b.array), 0, fmod=fmod)
        else:
            quotient = a.wide / b.wide
            web.compute(
                operator, [a, b], quotient if is_float(x.dtype) else np.trunc(quotient), a.drift / least
            )


def compare(web: Web, x: Value) -> None:
    """And mostly choose by the result."""
    require(x.dtype != U8)
    other = web.partner(x)
    require(not x.drift and not other.drift)
    operator, function = web.case.pick(*(LOGIC if x.dtype == BOOL else COMPARISONS).items())
    condition = web.move(operator, [x, other], function(x.array, other.array))
    if web.case.chance(0.2):
        condition = web.move("Not", [condition], ~condition.array)
    if x.dtype != BOOL and web.case.chance(0.7):
        a, b = web.case.shuffled([x, web.case.pick(other, web.constant(web.case.plain(x.dtype, ())))])
        web.move("Where", [condition, a, b], np.where(condition.array, a.array, b.array))


def cast(web: Web, x: Value) -> None:
    dtype = web.case.pick(F32, F32, I64, I64, I32, BOOL, F64, F16, U8)
    require(is_float(dtype) or not x.drift)
    result = x.wide if is_float(dtype) or dtype == BOOL else np.trunc(x.wide)
    web.compute("Cast", [x], result, x.drift, dtype, to=code(dtype))


def rearrange(web: Web, x: Value) -> None:
    case, rank = web.case, len(x.shape)
    operator = case.pick("Transpose", "Reshape", "Unsqueeze", "Unsqueeze", "Squeeze", "Expand", "Identity")
    if operator == "Transpose":
        require(rank)
        order = case.shuffled(range(rank))
        web.move(operator, [x], x.array.transpose(order), perm=order)
    elif operator == "Reshape":
        require(x.array.size)
        shape = case.usually(regrouped(case, x.shape), (-1,))
        web.move(operator, [x, web.constant(i64(shape))], x.array.reshape(shape))
    elif operator == "Unsqueeze":
        axis = case.axis(rank + 1)
        web.move(operator, [x], np.expand_dims(x.array, axis), axes=[axis])
    elif operator == "Squeeze":
        require(1 in x.shape)
        axis = x.shape.index(1) - case.pick(0, rank)
        web.move(operator, [x], x.array.squeeze(axis), axes=[axis])
    elif operator == "Expand":
        shape = case.narrower((2, *(case.between(1, 3) if size == 1 else size for size in x.shape)))
        expanded = np.broadcast_to(x.array, np.broadcast_shapes(x.shape, shape))
        web.move(operator, [x, web.constant(i64(shape))], expanded)
    else:
        web.move(operator, [x], x.array)


def select(web: Web, x: Value) -> None:
    require(x.shape and x.array.size)
    case = web.case
    axis = case.axis(len(x.shape))
    size = x.shape[axis]
    if case.chance():
        computed = [
            it for it in web.values if it.dtype in (I32, I64) and peak(it.array) < size and it.array.size < 9
        ]
        indices = case.pick(
            *computed[-2:], web.constant(case.integers(I64, case.pick((), (), (1,), (2,)), -size, size - 1))
        )
        web.move("Gather", [x, indices], x.array.take(indices.array, axis), axis=axis)
    else:
        start, step = case.between(-size, size - 1), case.pick(1, 1, 2, -1)
        end = case.pick(case.between(-size, size), step // abs(step) * 1_000_000)
        numbers = [web.constant(i64([it])) for it in (start, end, axis, step)]
        result = x.array.take(range(size)[start:end:step], axis)
        web.move("Slice", [x, *(numbers[:3] if step == 1 and case.chance() else numbers)], result)


def concat(web: Web, x: Value) -> None:
    require(x.shape)
    axis = web.case.axis(len(x.shape))
    rest = np.delete(x.shape, axis).tolist()
    alike = [it for it in web.values if it.dtype == x.dtype and len(it.shape) == len(x.shape)]
    fitting = [it for it in alike if np.delete(it.shape, axis).tolist() == rest]
    parts = web.case.shuffled([x, web.case.pick(*fitting, web.constant(web.case.plain(x.dtype, x.shape)))])
    web.move("Concat", parts, np.concatenate([it.array for it in parts], axis), axis=axis)


def reduce(web: Web, x: Value) -> None:
    require(is_number(x) and x.shape and x.array.size)
    axis, keeps = web.case.axis(len(x.shape)), web.case.chance()
    count = x.shape[axis]
    is_whole = not x.drift and x.dtype != F16 and (x.wide % 1 == 0).all()
    error = x.drift * count + (0 if is_whole else own_error(x, peak(x.array) * math.sqrt(count)))
    options: list[tuple[str, Function, float]] = [
        ("ReduceSum", np.sum, error),
        ("ReduceMax", np.max, x.drift),
    ]
    options += (
        [("ReduceMean", np.mean, x.drift + own_error(x, peak(x.array)))]
        if is_float(x.dtype)
        else [("ReduceProd", np.prod, 0)]
    )
    operator, function, drift = web.case.pick(*options)
    web.compute(
        operator, [x], function(x.wide, axis, keepdims=keeps), drift, axes=[axis], keepdims=int(keeps)
    )


def layer(web: Web, x: Value) -> None:
    require(is_float(x.dtype) and x.shape and x.array.size)
    if web.case.chance(0.3):
        axis = web.case.axis(len(x.shape))
        web.compute("Softmax", [x], softmax(x.wide, axis), x.drift + own_error(x, 1), axis=axis)
        return
    terms = x.shape[-1]
    weights = web.constant(web.case.normal(x.dtype, (terms, web.case.between(1, 5)), terms**-0.5))
    gain = float(np.abs(weights.wide).sum(0).max())
    web.compute("MatMul", [x, weights], x.wide @ weights.wide, gain * (x.drift + own_error(x, peak(x.array))))


def measure(web: Web, x: Value) -> None:
    case = web.case
    if case.chance(0.15):
        web.move("Size", [x], i64(x.array.size))
    elif case.opset >= 15 and case.chance(0.3):
        start, end = case.between(-3, 2), case.maybe(case.between(-2, 4))
        web.move("Shape", [x], i64(x.shape[start:end]), start=start, end=end)
    else:
        web.move("Shape", [x], i64(x.shape))


def use_as_size(web: Web, x: Value) -> None:
    """Lets computed integers decide the shape of something else."""
    require(x.dtype == I64 and len(x.shape) <= 1 and x.array.size <= 4 and peak(x.array) <= 40)
    case, target = web.case, web.case.pick(*web.values[:2], web.recent())
    if not x.shape:
        start, step = case.between(-2, 2), case.pick(1, 1, 2, -1)
        web.move(
            "Range",
            [web.constant(i64(start)), x, web.constant(i64(step))],
            i64(range(start, int(x.array), step)),
        )
        return
    sizes = tuple(x.array.tolist())
    if len(sizes) == 1 and target.shape and case.chance():
        begin = web.constant(i64([0]))
        web.move("Slice", [target, begin, x], target.array[: sizes[0]])
        return
    require(min(sizes, default=0) >= 0)
    if math.prod(sizes) and target.array.size and target.array.size % math.prod(sizes) == 0:
        shape = web.move("Concat", [x, web.constant(i64([-1]))], i64([*sizes, -1]), axis=0)
        web.move("Reshape", [target, shape], target.array.reshape(*sizes, -1))
        return
    fill: Array = case.plain(case.pick(F32, I64), (1,))
    if sizes and case.chance():
        web.move("Expand", [web.constant(fill), x], np.broadcast_to(fill, sizes))
    else:
        web.move("ConstantOfShape", [x], np.broadcast_to(fill[0], sizes), value=fill)
