"""Operators that read or write at positions."""

import math

import numpy as np

from ..case import Case
from ..draw import i64, peak
from ..dtypes import BOOL, F32, I32, I64, Array, DType, Shape, bounds
from ..registry import operators
from .layout import resized


def positions(case: Case, dtype: DType, shape: Shape, size: int) -> Array:
    return case.integers(dtype, shape, -size if case.opset >= 11 and case.chance() else 0, size - 1)


def from_either_end(case: Case, indices: Array, sizes: Array | int) -> Array:
    is_negative = case.flags(indices.shape, case.pick(0, 0.5) if case.opset >= 11 else 0)
    return np.asarray(indices - is_negative * sizes, indices.dtype)


@operators("Slice", turns=3)
def slice_of(case: Case) -> None:
    x = case.wild(case.dtype(), case.shape(1, 4))
    axes = case.maybe(case.axes(x.ndim, case.opset >= 11), 0.7)
    sizes = [x.shape[axis] for axis in axes or range(x.ndim)]
    index_type = case.pick(I32, I64, I64) if case.opset >= 10 else I64
    far = [*bounds(index_type), *bounds(I32), -bounds(index_type)[1]]
    has_steps = case.opset >= 10 and case.chance(0.6)
    steps = [case.usually(case.pick(1, 2, -1, -2), 3, -7, 100) if has_steps else 1 for _ in sizes]
    starts, ends = [], []
    for size, step in zip(sizes, steps, strict=True):
        # Mostly in the step's direction, as otherwise few slices would hold anything.
        start, end = sorted(case.choices.sample(range(size + 2), 2), reverse=(step < 0) == case.chance(0.9))
        starts.append(case.usually(start - size * case.between(0, 1), *far, -size - 2))
        ends.append(case.usually(end - size * (end < size and case.chance()), *far, -size - 1))
    if case.opset < 10:
        case.exact(case.node("Slice", x, starts=starts, ends=ends, axes=axes))
    else:
        lists = (starts, ends, axes, steps if has_steps else None)
        case.exact(case.node("Slice", x, *(np.array(it, index_type) if it else None for it in lists)))

    def standard() -> list[Array]:
        """Going backwards, it clamps a start to the first element, where NumPy would take nothing."""
        y = x
        for axis, size, start, end, step in zip(
            axes or range(x.ndim), sizes, starts, ends, steps, strict=True
        ):
            low, high = (0, size) if step > 0 else (-1, size - 1)
            first = min(max(start + size * (start < 0), 0), high)
            y = y.take(i64(range(first, min(max(end + size * (end < 0), low), high), step)), axis)
        return [y]

    case.standard = standard


@operators("Gather", turns=2)
def gather(case: Case) -> None:
    shape = case.shape(1, 4)
    attributes = case.some(axis=[case.axis(len(shape))])
    axis = attributes.get("axis", 0)
    x = case.wild(case.dtype(), resized(shape, axis, max(shape[axis], 1)))
    count = tuple(min(size, 9) for size in case.shape(0, 2))
    case.exact(
        case.node("Gather", x, positions(case, case.pick(I32, I64), count, x.shape[axis]), **attributes)
    )


@operators("GatherElements")
def gather_elements(case: Case) -> None:
    x = case.wild(case.dtype(), case.shape(1, 4, empty=False))
    attributes = case.some(axis=[case.axis(x.ndim)])
    axis = attributes.get("axis", 0)
    shape = resized(tuple(case.usually(it, case.between(1, it)) for it in x.shape), axis, case.between(0, 6))
    indices = positions(case, case.pick(I32, I64), shape, x.shape[axis])
    case.exact(case.node("GatherElements", x, indices, **attributes))


@operators("GatherND")
def gather_nd(case: Case) -> None:
    x = case.wild(case.dtype(), case.shape(1, 4, empty=False))
    attributes = case.some(batch_dims=range(x.ndim))
    batch = attributes.get("batch_dims", 0)
    outer = (*x.shape[:batch], *(case.usually(case.between(1, 3), 0) for _ in range(case.between(0, 2))))
    sizes = x.shape[batch : case.between(batch + 1, x.ndim)]
    indices = np.stack([positions(case, I64, outer, size) for size in sizes], -1)
    case.exact(case.node("GatherND", x, indices, **attributes))


def scatter(case: Case, shape: Shape, indices: Array, updates: Shape, attributes: dict[str, str]) -> None:
    dtype = case.dtype()
    if attributes.get("reduction") in ("add", "mul"):
        x = case.summable(dtype, shape)
        new = case.integers(dtype, updates, -1, 1) if dtype.kind in "iu" else case.summable(dtype, updates)
        magnitude = peak(x, new) if attributes["reduction"] == "add" else 0
        case.close(case.node(case.subject, x, indices, new, **attributes), magnitude=magnitude)
        return
    x, new = case.wild(dtype, shape), case.wild(dtype, updates)
    case.exact(case.node(case.subject, x, indices, new, **attributes))
    if extreme := {"max": np.maximum, "min": np.minimum}.get(attributes.get("reduction", "none")):
        axis = None if case.subject == "ScatterND" else int(attributes.get("axis", 0))
        case.standard = lambda: [scattered(x, indices, new, axis, extreme)]


def scattered(x: Array, indices: Array, updates: Array, axis: int | None, combine: np.ufunc) -> Array:
    """By the standard, where NaN wins as in `Max` and `Min`. Without an axis the indices are tuples."""
    if axis is None:
        places = list(np.moveaxis(indices, -1, 0))
    else:
        places = list(np.indices(indices.shape))
        places[axis] = indices
    result = x.copy()
    combine.at(result, tuple(places), updates)
    return result


def reductions(case: Case) -> list[str]:
    return ["none", "add", "mul", *(["max", "min"] if case.opset >= 18 else [])]


@operators("ScatterElements", turns=2)
@operators("Scatter")
def scatter_elements(case: Case) -> None:
    shape = case.shape(1, 4, empty=False)
    attributes = case.some(axis=[case.old_axis(len(shape))], reduction=reductions(case))
    axis = attributes.get("axis", 0)
    part = resized(tuple(case.usually(it, case.between(1, it)) for it in shape), axis, shape[axis])
    if attributes.get("reduction", "none") == "none":
        indices = case.numbers.random(part).argsort(axis)
    else:
        indices = case.integers(I64, part, 0, shape[axis] - 1)
    indices = indices.take(range(case.usually(case.between(1, min(shape[axis], 4)), 0)), axis)
    indices = from_either_end(case, indices.astype(case.pick(I32, I64)), shape[axis])
    scatter(case, shape, indices, indices.shape, attributes)


@operators("ScatterND", turns=2)
def scatter_nd(case: Case) -> None:
    shape = case.shape(1, 4, empty=False)
    attributes = case.some(reduction=reductions(case))
    depth = case.between(1, len(shape))
    places = math.prod(shape[:depth])
    count = case.usually(case.between(1, min(places, 4)), 0)
    outer = case.pick((count,), (count,), (1, count), (count, 1), *[()] * (count == 1))
    chosen = case.numbers.choice(places, count, replace=attributes.get("reduction", "none") != "none")
    indices = i64(np.stack(np.unravel_index(chosen, shape[:depth]), -1)).reshape(*outer, depth)
    scatter(
        case, shape, from_either_end(case, indices, i64(shape[:depth])), outer + shape[depth:], attributes
    )


@operators("OneHot")
def one_hot(case: Case) -> None:
    # ONNX Runtime has these combinations of the types of indices, depth and values.
    index_type, depth_type, value_type = case.pick(
        (I64, I64, I64), (F32, I64, I64), (I64, I64, F32), (I64, I32, F32), (F32, F32, F32),
        (I32, F32, I32), (I32, F32, F32), (I64, F32, I64), (I64, F32, I32), (I64, F32, F32),
    )  # fmt: skip
    depth = case.between(1, 6)
    indices = case.integers(index_type, case.shape(1, 3), -depth - 1 if case.opset >= 11 else 0, depth + 1)
    operands = (indices, np.full(case.pick((), (1,)), depth, depth_type), case.wild(value_type, (2,)))
    case.exact(case.node("OneHot", *operands, **case.some(axis=[case.old_axis(indices.ndim + 1)])))


@operators("NonZero")
def non_zero(case: Case) -> None:
    x = case.sprinkle(case.wild(case.dtype(), case.shape(1)), [0], case.pick(0.5, 0.5, 1))
    case.exact(case.node("NonZero", x))


@operators("Compress")
def compress(case: Case) -> None:
    x = case.wild(case.dtype(), case.shape(1, 4))
    axis = case.maybe(case.old_axis(x.ndim), 0.7)
    size = x.size if axis is None else x.shape[axis]
    case.exact(case.node("Compress", x, case.plain(BOOL, (case.usually(size, size // 2),)), axis=axis))
