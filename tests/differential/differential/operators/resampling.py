"""Operators that read an image between its pixels."""

import math
from typing import Any

import numpy as np

from ..case import Case
from ..draw import f32, i64, peak
from ..dtypes import F32, F64, Array, Shape, is_float
from ..registry import operators

SCALES = (0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 2.0, 3.0, 0.61, 1.37, 2.23)


def image_shape(case: Case) -> Shape:
    rank = case.pick(4, 4, 4, 4, 1, 2, 3, 5)
    shape = tuple(case.between(1, 3) if rank > 2 and axis < 2 else case.between(1, 7) for axis in range(rank))
    return case.usually(shape, (*shape[:-1], 17))


def resize_attributes(case: Case, rank: int, is_integer: bool) -> dict[str, Any]:
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
    transforms += ["half_pixel_symmetric"] * (case.opset >= 19) + ["tf_half_pixel_for_nn"] * (
        case.opset == 11
    )
    # The standard does not say how interpolated integers are rounded.
    # And ONNX Runtime interpolates no vectors.
    modes = ["nearest"] if is_integer or rank == 1 else ["nearest", "linear", "linear"]
    modes += ["cubic"] * 2 * (not is_integer and case.opset >= 11 and rank in (2, 4))
    attributes = case.some(coordinate_transformation_mode=transforms, extrapolation_value=(0.0, 7.0))
    mode = case.pick(*modes)
    if mode != "nearest" or case.chance():
        attributes["mode"] = mode
    if mode == "nearest":
        return attributes | case.some(
            nearest_mode=("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        )
    cubic = case.some(cubic_coeff_a=(-0.5, -0.75), exclude_outside=(0, 1)) if mode == "cubic" else {}
    return attributes | cubic | case.some(antialias=(0, 1))


def hinges_on_rounding(transform: str, size: int, scale: float, count: int, region: Array) -> bool:
    """Whether an output lies on a pixel or half-way between two, by arithmetic that is not exact."""
    at = np.arange(count)
    stretch = (size - 1) / max(count - 1, 1)
    if transform == "align_corners":
        places, factors = at * stretch, [stretch]
    elif transform == "tf_crop_and_resize":
        places, factors = region[0] * (size - 1) + at * (region[1] - region[0]) * stretch, [stretch]
    elif transform == "half_pixel_symmetric":
        kept = count / (size * scale)
        places, factors = size / 2 * (1 - kept) + (at + 0.5) / scale, [scale, kept]
    else:
        places, factors = (at + (transform != "asymmetric") / 2) / scale, [scale]
    is_close = (np.abs(2 * places - np.rint(2 * places)) < 1e-3) & (places != 0)
    return bool(is_close.any()) and any(factor * 64 % 1 for factor in factors)


def resize_in_opset_10(x: Array, scales: list[float], counts: list[int], is_nearest: bool) -> Array:
    """ONNX's evaluator has no such version. Place `i` reads place `i / scale`."""
    y = x if is_nearest else x.astype(F64)
    for axis, (scale, count) in enumerate(zip(scales, counts, strict=True)):
        size, places = x.shape[axis], np.arange(count) / scale
        if is_nearest:
            y = np.take(y, np.minimum(np.ceil(places) if scale < 1 else places, size - 1).astype(int), axis)
        else:
            weights = np.stack([np.interp(places, np.arange(size), unit) for unit in np.eye(size)])
            y = np.moveaxis(np.moveaxis(y, axis, -1) @ weights, -1, axis)
    return y.astype(x.dtype)


@operators("Resize", turns=8)
def resize(case: Case) -> None:
    dtype, shape = case.dtype("T1" if case.opset >= 11 else "T"), image_shape(case)
    rank = len(shape)
    attributes = resize_attributes(case, rank, not is_float(dtype))
    is_nearest = attributes.get("mode", "nearest") == "nearest"
    transform = attributes.get(
        "coordinate_transformation_mode", "half_pixel" if case.opset >= 11 else "asymmetric"
    )
    moving = list(
        range(rank) if is_nearest and case.chance(0.2) else range({3: 1, 4: 2, 5: 2}.get(rank, 0), rank)
    )
    listed = list(range(rank))
    by_sizes = case.opset >= 11 and case.chance()
    if case.opset >= 18 and case.chance():
        listed = case.shuffled(moving)
        attributes["axes"] = [case.usually(axis, axis - rank) for axis in listed]
        if by_sizes:
            attributes |= case.some(keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"))
    sizes = [shape[axis] for axis in listed]
    regions = f32(
        [case.pick((0, 1), (0.25, 0.75), (-0.25, 1.5), (0.5, 1)) if it in moving else (0, 1) for it in listed]
    )

    while True:
        if by_sizes:
            asked = [case.between(1, 12) if axis in moving else shape[axis] for axis in listed]
            scales = [new / old for new, old in zip(asked, sizes, strict=True)]
            if (policy := attributes.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
                scales = [(min if policy == "not_larger" else max)(scales)] * len(scales)
            exact_counts = np.multiply(sizes, scales) + 0.5
            if (np.abs(exact_counts - np.rint(exact_counts)) < 1e-3).any():
                continue
        else:
            scales = [case.pick(*SCALES) if axis in moving else 1.0 for axis in listed]
            exact_counts = np.multiply(sizes, scales)
        counts = [int(count) for count in exact_counts]
        axes = zip(sizes, scales, counts, regions, strict=True)
        stays = any(
            count == size and (scale != 1 or transform == "tf_crop_and_resize")
            for size, scale, count in zip(sizes, scales, counts, strict=True)
        )
        # ONNX Runtime departs where a size stays, and ONNX's evaluator lacks this transform.
        if stays and transform == "tf_half_pixel_for_nn":
            continue
        if min(counts) > 0 and not (is_nearest and any(hinges_on_rounding(transform, *it) for it in axes)):
            break

    case.ort_may_depart = stays or ("keep_aspect_ratio_policy" in attributes and min(attributes["axes"]) < 0)
    # ONNX's evaluator multiplies even for `nearest`, so it cannot vouch for infinities or long integers.
    x = case.wild(dtype, shape) if is_nearest and not case.ort_may_depart else case.plain(dtype, shape)
    if case.opset < 11:
        y = case.node("Resize", x, f32(scales), **attributes)
        if stays:
            case.standard = lambda: [resize_in_opset_10(x, scales, counts, is_nearest)]
    else:
        unused = f32([]) if case.opset < 13 else None
        region = regions.T.ravel() if transform == "tf_crop_and_resize" else unused
        # With `axes`, ONNX Runtime does not load the model unless `sizes` is a constant.
        place = case.constant if "axes" in attributes else case.place
        target = (unused, place(i64(asked))) if by_sizes else (f32(scales),)
        y = case.node("Resize", x, region, *target, **attributes)
    if is_nearest:
        case.exact(y)
    else:
        # Scales are f32, whatever the image is.
        case.close(y, magnitude=2 * peak(x), precision=F32 if dtype == F64 else None)


@operators("Upsample")
def upsample(case: Case) -> None:
    x = case.plain(case.dtype(), case.shape(4, 4, empty=False))
    scales = [1.0, 1.0, *(case.pick(1.0, 1.5, 2.0, 3.0) for _ in range(2))]
    attributes = case.some(mode=("nearest", "linear") if is_float(x.dtype) else ["nearest"])
    if case.opset < 9:
        y = case.node("Upsample", x, scales=scales, **attributes)
    else:
        y = case.node("Upsample", x, f32(scales), **attributes)
    case.close(y, magnitude=peak(x) * math.sqrt(max(x.shape)))


@operators("GridSample", turns=3)
def grid_sample(case: Case) -> None:
    rank = case.usually(2, 3) if case.opset >= 20 else 2
    modes = (
        ["nearest", "linear", *["cubic"] * (rank == 2)]
        if case.opset >= 20
        else ["nearest", "bilinear", "bicubic"]
    )
    attributes = case.some(mode=modes, padding_mode=("zeros", "border", "reflection"), align_corners=(0, 1))
    batch = case.between(1, 2)
    x = case.plain(case.dtype("T1"), (batch, case.between(1, 3), *(case.between(2, 6) for _ in range(rank))))
    shape = (batch, *(case.between(1, 4) for _ in range(rank)), rank)
    # Sixteenths are exact in every float type, so `nearest` meets true ties and no near ones.
    reach = case.pick(16, 24, 60)
    grid = (case.integers(F64, shape, -reach, reach) / 16).astype(x.dtype)
    case.close(case.node("GridSample", x, grid, **attributes), magnitude=2 * peak(x))


@operators("AffineGrid")
def affine_grid(case: Case) -> None:
    rank, batch = case.pick(2, 3), case.between(1, 2)
    theta = case.plain(case.dtype("T1"), (batch, rank, rank + 1))
    size = i64([batch, case.between(1, 3), *(case.between(2, 6) for _ in range(rank))])
    case.close(
        case.node("AffineGrid", theta, size, **case.some(align_corners=(0, 1))), magnitude=2 * peak(theta)
    )
