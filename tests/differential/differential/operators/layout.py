"""Operators that make tensors, or rearrange them whatever their values."""

import math

import numpy as np

from ..case import Case
from ..draw import i64
from ..dtypes import F16, F32, I32, I64, Array, Shape, bounds, code, is_float, runnable
from ..registry import operators


@operators("Identity")
def identity(case: Case) -> None:
    x = case.wild(case.dtype("V" if case.opset >= 14 else "T"), case.shape())
    case.exact(case.node("Identity", x))


@operators("Shape Size")
def shape_of(case: Case) -> None:
    x = case.plain(case.dtype(), case.shape())
    positions = range(-x.ndim - 2, x.ndim + 3)
    case.exact(case.node(case.subject, x, **case.some(start=positions, end=positions)))


def regrouped(case: Case, shape: Shape) -> Shape:
    """Another shape with as many elements."""
    sizes = [1] * case.between(0 if math.prod(shape) == 1 else 1, 4)
    for size in shape if sizes else ():
        for factor in (2, size // 2) if size % 2 == 0 else (size,):
            sizes[case.axis(len(sizes))] *= factor
    return tuple(sizes)


@operators("Reshape", turns=2)
def reshape(case: Case) -> None:
    x = case.wild(case.dtype(), case.shape())
    target = list(case.usually(regrouped(case, x.shape), x.shape))
    attributes = case.some(allowzero=(0, 1))
    if 0 in target and not attributes.get("allowzero"):
        target = list(x.shape)  # A 0 copies the input's size.
    if target and 0 not in target and case.chance():
        target[case.axis(len(target))] = -1
    for axis, size in enumerate(x.shape[: len(target)]):
        if target[axis] == size and not attributes.get("allowzero") and case.chance():
            target[axis] = 0
    case.exact(case.node("Reshape", x, i64(target), **attributes))


@operators("Flatten")
def flatten(case: Case) -> None:
    x = case.wild(case.dtype(), case.shape(1))
    case.exact(case.node("Flatten", x, **case.some(axis=(case.old_axis(x.ndim), x.ndim, 0))))


@operators("Squeeze Unsqueeze")
def squeeze(case: Case) -> None:
    shape = case.shape(1)
    chosen = case.axes(len(shape), case.opset >= 11)
    ones = {axis % len(shape) for axis in chosen}
    axes: list[int] | None = chosen
    if case.subject == "Squeeze":
        shape, axes = (
            tuple(1 if axis in ones else size for axis, size in enumerate(shape)),
            case.maybe(chosen, 0.7),
        )
    else:
        shape = tuple(size for axis, size in enumerate(shape) if axis not in ones)
    x = case.wild(case.dtype(), shape)
    if case.opset >= 13:
        case.exact(case.node(case.subject, x, None if axes is None else i64(axes)))
    else:
        case.exact(case.node(case.subject, x, axes=axes))


@operators("Transpose")
def transpose(case: Case) -> None:
    x = case.wild(case.dtype(), case.shape(0, 6))
    case.exact(case.node("Transpose", x, perm=case.maybe(case.shuffled(range(x.ndim)), 0.8) or None))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


@operators("Concat")
def concat(case: Case) -> None:
    dtype, shape = case.dtype(), case.shape(1, 4)
    axis = case.old_axis(len(shape))
    parts = [case.wild(dtype, resized(shape, axis, case.between(0, 4))) for _ in range(case.between(0, 3))]
    case.exact(case.node("Concat", *case.shuffled([*parts, case.wild(dtype, shape)]), axis=axis))


@operators("Split", turns=2)
def split(case: Case) -> None:
    shape, count = case.shape(1, 4), case.between(1, 4)
    attributes = case.some(axis=[case.old_axis(len(shape))])
    sizes = case.maybe([case.between(0, 4) for _ in range(count)])
    each = case.between(1, 4)
    total = sum(sizes) if sizes else each * count
    if not sizes and case.opset >= 18:
        attributes["num_outputs"] = count
        total -= case.between(0, min(each, count) - 1)  # The last part may be shorter.
    x = case.wild(case.dtype(), resized(shape, attributes.get("axis", 0), total))
    if case.opset >= 13:
        case.exact(*case.nodes("Split", [True] * count, x, i64(sizes) if sizes else None, **attributes))
    else:
        case.exact(*case.nodes("Split", [True] * count, x, split=sizes, **attributes))


@operators("Expand", turns=2)
def expand(case: Case) -> None:
    shape, target = case.broadcasting(2)
    case.exact(case.node("Expand", case.wild(case.dtype(), shape), i64(target)))


@operators("Tile")
def tile(case: Case) -> None:
    x = case.wild(case.dtype(), case.shape(0, 4))
    case.exact(case.node("Tile", x, i64([case.usually(case.between(1, 2), 0, 3) for _ in x.shape])))


@operators("Pad", turns=3)
def pad(case: Case) -> None:
    x = case.wild(case.dtype(), case.shape(1, 4, empty=case.chance(0.3)))
    modes = ["constant", "reflect", "edge", *["wrap"] * (case.opset >= 19)] if x.size else ["constant"]
    attributes = case.some(mode=modes)
    axes = case.maybe(case.axes(x.ndim)) if case.opset >= 18 else None
    sizes = [x.shape[axis] for axis in axes or range(x.ndim)]
    crops = case.chance(0.2)
    before, after = [], []
    for size in sizes:
        cuts = [case.between(0, max(size - 1, 0) // 2) if crops and case.chance() else 0 for _ in range(2)]
        most = min(size - sum(cuts) - 1, 3) if attributes.get("mode") == "reflect" else 3
        before.append(-cuts[0] or case.between(0, most))
        after.append(-cuts[1] or case.between(0, most))
    if case.opset < 11:
        case.exact(case.node("Pad", x, pads=before + after, **attributes, **case.some(value=(1.5, -2.0))))
        return
    axes_input = np.array(axes, case.pick(I32, I64)) if axes else None
    case.exact(
        case.node("Pad", x, i64(before + after), case.maybe(case.wild(x.dtype, ())), axes_input, **attributes)
    )


@operators("CenterCropPad")
def center_crop_pad(case: Case) -> None:
    # ONNX Runtime expands it, into `Pad` and into arithmetic that takes only i64.
    x = case.wild(case.pick(*runnable("Pad", 18, "T")), case.shape(1, 4, empty=False))
    axes = case.maybe(case.axes(x.ndim))
    target = case.integers(I64, (len(axes or x.shape),), 1, 7)
    case.exact(case.node("CenterCropPad", x, target, axes=axes))


@operators("DepthToSpace SpaceToDepth")
def blocks(case: Case) -> None:
    block = case.between(1, 3)
    batch, channels, height, width = case.shape(4, 4)
    if case.subject == "DepthToSpace":
        shape = (batch, channels * block**2, height, width)
    else:
        shape = (batch, channels, height * block, width * block)
    x = case.wild(case.dtype(), shape)
    case.exact(case.node(case.subject, x, blocksize=block, **case.some(mode=("DCR", "CRD"))))


@operators("Trilu")
def trilu(case: Case) -> None:
    x = case.wild(case.dtype(), case.shape(2, 4))
    diagonal = case.maybe(i64(case.usually(case.between(-6, 6), 2**31, -(2**40))), 0.7)
    case.exact(case.node("Trilu", x, diagonal, **case.some(upper=(0, 1))))


@operators("ReverseSequence")
def reverse_sequence(case: Case) -> None:
    x = case.wild(case.dtype(), case.shape(2, 4, empty=False))
    attributes = case.pick({}, {"batch_axis": 1, "time_axis": 0}, {"batch_axis": 0, "time_axis": 1})
    batch_axis = attributes.get("batch_axis", 1)
    lengths = case.integers(I64, (x.shape[batch_axis],), case.usually(1, 0), x.shape[1 - batch_axis])
    case.exact(case.node("ReverseSequence", x, lengths, **attributes))


@operators("ConstantOfShape")
def constant_of_shape(case: Case) -> None:
    value = case.maybe(case.wild(case.dtype("T2"), (1,)), 0.85)
    case.exact(case.node("ConstantOfShape", i64(case.shape()), value=value))


@operators("EyeLike")
def eye_like(case: Case) -> None:
    x = case.plain(case.dtype("T1"), case.shape(2, 2))
    case.exact(case.node("EyeLike", x, **case.some(dtype=[code(case.dtype("T2"))], k=range(-5, 6))))


@operators("Range")
def range_of(case: Case) -> None:
    dtype, count = case.dtype(), case.usually(case.size(), 0, -2)
    operands: list[Array]
    if is_float(dtype):
        step = case.pick(1, 2, -1, 0.5, -0.25, 0.1, -0.3)
        start = case.pick(0, 1, -2.5, 3)
        # Only a step that is exact may end on the limit, or else the count would hinge on rounding.
        slack = case.pick(0, 0.5) if step % 0.25 == 0 else 0.5
        count = min(count, 30) if dtype == F16 else count
        operands = [np.array(it, dtype) for it in (start, start + (count - slack) * step, step)]
    else:
        far = bounds(dtype)[1] // 1024
        first, stride = (
            case.usually(case.between(-9, 9), far, -far),
            case.usually(case.pick(1, 2, -1, -3), far),
        )
        operands = [
            np.array(it, dtype) for it in (first, first + count * stride - case.between(0, 1), stride)
        ]
    # An engine may add the step again and again.
    case.close(case.node("Range", *operands), magnitude=3 + (count if dtype == F32 else 0))
