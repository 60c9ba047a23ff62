"""Operators that combine or order the elements along axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..case import Case
from ..draw import f32, i64, peak
from ..dtypes import BOOL, F32, F64, I32, I64, Array, DType, Shape, bounds, is_float
from ..registry import operators


def reducible(case: Case, dtype: DType, shape: Shape) -> Array:
    """Values whose reduction cannot overflow on the way."""
    count = max(math.prod(shape), 1)
    if case.subject in ("ReduceMax", "ReduceMin"):
        return case.wild(dtype, shape)
    if case.subject == "ReduceProd":
        x = case.sprinkle(np.ones(shape, dtype), [1] if dtype.kind == "u" else [-1], 0.3)
        if is_float(dtype):
            x = np.asarray(x * case.uniform(dtype, shape, 0.95, 1.05))
        few = case.summable(dtype, (min(x.size, 3),), 9 if is_float(dtype) else int(bounds(dtype)[1] ** 0.33))
        x.flat[case.choices.sample(range(x.size), few.size)] = few
        return x
    if not is_float(dtype):
        limit = bounds(dtype)[1] // count
        limit = math.isqrt(limit) if case.subject in ("ReduceL2", "ReduceSumSquare") else limit
        return np.asarray(np.clip(case.summable(dtype, shape, limit), -limit, limit))
    x = case.summable(dtype, shape)
    if case.subject == "ReduceLogSumExp" and case.chance(0.2):
        return np.asarray(x * dtype.type(100))
    return np.asarray(np.abs(x)) if case.subject == "ReduceLogSum" else x


def reduced(operator: str, x: Array, axes: tuple[int, ...], keeps: bool) -> Array:
    """By the standard. ONNX's evaluator takes some integers through floats, as ONNX Runtime does."""
    wide = x.astype(F64) if is_float(x.dtype) else x
    low, high = (
        (-np.inf, np.inf) if is_float(x.dtype) else (False, True) if x.dtype == BOOL else bounds(x.dtype)
    )

    def total(terms: Array) -> Array:
        return np.asarray(terms.sum(axes, keepdims=True))

    def mean() -> Array:
        count = math.prod(x.shape[axis] for axis in axes)
        return (
            total(wide) / count
            if is_float(x.dtype)
            else np.sign(total(wide)) * (np.abs(total(wide)) // count)
        )

    def log_sum_exp() -> Array:
        top = np.nan_to_num(wide.max(axes, keepdims=True, initial=low), neginf=0, posinf=0)
        return np.asarray(np.log(total(np.exp(wide - top))) + top)

    formulas: dict[str, Callable[[], Any]] = {
        "ReduceL1": lambda: total(np.abs(wide)),
        "ReduceL2": lambda: np.sqrt(total(wide * wide)),
        "ReduceLogSum": lambda: np.log(total(wide)),
        "ReduceLogSumExp": log_sum_exp,
        "ReduceMax": lambda: wide.max(axes, keepdims=True, initial=low),
        "ReduceMean": mean,
        "ReduceMin": lambda: wide.min(axes, keepdims=True, initial=high),
        "ReduceProd": lambda: wide.prod(axes, keepdims=True),
        "ReduceSum": lambda: total(wide),
        "ReduceSumSquare": lambda: total(wide * wide),
    }
    result = np.asarray(formulas[operator]()).astype(x.dtype)
    return result if keeps else result.squeeze(axes)


@operators("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd ReduceSumSquare")
@operators("ReduceMax ReduceMin ReduceMean ReduceSum", turns=2)
def reduce(case: Case) -> None:
    dtype, has_logarithm = case.dtype(), "Log" in case.subject
    dtype = F32 if has_logarithm and not is_float(dtype) else dtype
    x = reducible(case, dtype, case.shape(empty=case.subject != "ReduceMean"))
    attributes = case.some(keepdims=(0, 1), noop_with_empty_axes=(0, 1))
    if case.opset >= (13 if case.subject == "ReduceSum" else 18):
        axes = case.maybe(case.axes(x.ndim, least=0), 0.8)
        y = case.node(case.subject, x, None if axes is None else i64(axes), **attributes)
    else:
        axes = case.maybe(case.axes(x.ndim, case.opset >= 11), 0.8) or None
        y = case.node(case.subject, x, axes=axes, **attributes)
    over = tuple(axes or (() if attributes.get("noop_with_empty_axes") else range(x.ndim)))
    case.standard = lambda: [reduced(case.subject, x, over, bool(attributes.get("keepdims", 1)))]
    magnitudes = {"ReduceSum": peak(x) * math.sqrt(x.size), "ReduceMean": peak(x)}
    if case.subject in ("ReduceMax", "ReduceMin"):
        case.exact(y)
    else:
        case.close(y, magnitude=1 if has_logarithm else magnitudes.get(case.subject, 0))


@operators("ArgMax ArgMin")
def arg_extreme(case: Case) -> None:
    x = case.wild(case.dtype(), case.shape(1, empty=False), nan=False)
    attributes = case.some(axis=[case.old_axis(x.ndim)], keepdims=(0, 1), select_last_index=(0, 1))
    case.exact(case.node(case.subject, x, **attributes))


@operators("CumSum")
def cumulative_sum(case: Case) -> None:
    dtype, shape = case.dtype(), case.shape(1)
    x = case.summable(dtype, shape, 9 if is_float(dtype) else bounds(dtype)[1] // max(*shape, 1))
    axis = np.array(case.axis(x.ndim), case.pick(I32, I64))
    y = case.node("CumSum", x, axis, **case.some(exclusive=(0, 1), reverse=(0, 1)))
    case.close(y, magnitude=peak(x) * math.sqrt(max(shape)))


def softmax(x: Array, axis: int = -1) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


@operators("Softmax LogSoftmax", turns=2)
@operators("Hardmax")
def normalized_exponential(case: Case) -> None:
    dtype, shape = case.dtype(), case.shape(1)
    x = case.wild(dtype, shape, nan=False) if case.subject == "Hardmax" else case.summable(dtype, shape)
    if case.chance(0.15):
        x = case.sprinkle(x, case.pick([-math.inf], [-1e4], [100.0, 1000.0]), 0.3)
    attributes: dict[str, Any] = case.some(axis=[case.old_axis(x.ndim)])
    if case.opset < 13 and x.ndim == 1:
        attributes.setdefault("axis", 0)
    case.close(
        case.node(case.subject, x, **attributes), magnitude=1 if case.subject == "LogSoftmax" else 1e-3
    )

    def standard() -> list[Array]:
        """ONNX's evaluator forgets that the axes from `axis` on were one before opset 13."""
        axis, wide = attributes.get("axis", -1 if case.opset >= 13 else 1), x.astype(F64)
        if case.opset < 13:
            wide, axis = wide.reshape(math.prod(shape[:axis]), math.prod(shape[axis:])), 1
        if case.subject == "Hardmax":
            is_top = wide == wide.max(axis, keepdims=True, initial=-np.inf)
            y = is_top & (is_top.cumsum(axis) == 1)
        elif case.subject == "LogSoftmax":
            wide = wide - wide.max(axis, keepdims=True, initial=-np.inf)
            y = wide - np.log(np.exp(wide).sum(axis, keepdims=True))
        else:
            y = softmax(wide, axis)
        return [y.reshape(shape).astype(dtype)]

    case.standard = standard


@operators("TopK", turns=2)
def top_k(case: Case) -> None:
    x = case.wild(case.dtype(), case.shape(1), nan=False)
    attributes = case.some(axis=[case.old_axis(x.ndim)], largest=(0, 1), sorted=[1])
    size = x.shape[attributes.get("axis", -1)]
    k = case.usually(case.between(min(size, 1), size), 0, size)
    if case.opset < 10:
        case.exact(*case.nodes("TopK", [True, True], x, k=k, **attributes))
    else:
        case.exact(*case.nodes("TopK", [True, True], x, i64([k]), **attributes))


@operators("NonMaxSuppression")
def non_max_suppression(case: Case) -> None:
    batch, classes, count = case.between(1, 2), case.between(1, 3), case.size(empty=True)
    boxes = case.uniform(F32, (batch, count, 4), 0.1, 2)
    scores = f32(case.numbers.permutation(batch * classes * count) / (batch * classes * count + 1) - 0.2)
    shape = case.pick((), (1,))
    most = case.maybe(np.full(shape, case.pick(0, 1, 2, 5, 2**63 - 1), I64), 0.9)
    overlap = case.maybe(np.full(shape, case.pick(0.0, 0.2, 0.5, 1.0), F32), 0.7)
    least_score = case.maybe(np.full(shape, case.pick(0.0, 0.3, -0.2), F32))
    operands = (boxes, scores.reshape(batch, classes, count), most, overlap, least_score)
    case.exact(case.node("NonMaxSuppression", *operands, **case.some(center_point_box=(0, 1))))


@operators("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(case: Case) -> None:
    x = case.plain(case.dtype(), case.shape(2, 4, empty=False))
    batch, classes, *rest = x.shape
    labels = case.integers(case.pick(I32, I64), (batch, *rest), 0, classes - 1)
    attributes = case.some(reduction=("none", "sum", "mean"), ignore_index=(-100, -1, classes))
    if "ignore_index" in attributes:
        labels.flat[1:] = case.sprinkle(labels, [attributes["ignore_index"]], 0.3).flat[1:]
    weights = case.maybe(case.uniform(x.dtype, (classes,), 0.2, 2))
    wanted = [True, case.subject == "SoftmaxCrossEntropyLoss" and case.chance()]
    outputs = case.nodes(case.subject, wanted, x, labels, weights, **attributes)
    terms = labels.size if attributes.get("reduction") == "sum" else 1
    case.close(*outputs, magnitude=(peak(x) + 1) * math.sqrt(terms))
