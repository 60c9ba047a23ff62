"""Operators that centre or scale by statistics."""

import math

import numpy as np

from ..case import Case
from ..draw import peak
from ..dtypes import F32, F64, I32, Array, DType, Shape
from ..registry import microsoft, operators

EPSILONS = (1e-12, 1e-5, 1e-3, 0.1)


def samples(case: Case, dtype: DType, shape: Shape) -> Array:
    """Sometimes so small that epsilon decides the result."""
    return case.normal(dtype, shape, 0.01) if case.chance(0.15) else case.summable(dtype, shape)


def stashed(dtype: DType) -> DType:
    """The precision of a result whose statistics `stash_type` asks to be taken in f32."""
    return F32 if dtype == F64 else dtype


def amplification(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    """By how much centring and scaling `x` along `axes` magnifies the rounding errors of its mean."""
    wide = np.nan_to_num(x.astype(F64), posinf=0, neginf=0)
    if not wide.size:
        return np.array(1.0)
    ratio = np.abs(wide).max(axes, keepdims=True) / np.sqrt(wide.var(axes, keepdims=True) + epsilon)
    # The variance may be taken as a difference of two means, which loses twice as many digits.
    return np.asarray(1 + ratio + (ratio**2 / 50) * (wide.var(axes, keepdims=True) > 0))


@operators("LayerNormalization", turns=3)
def layer_normalization(case: Case) -> None:
    x = samples(case, case.dtype(), case.shape(1, 4, empty=False))
    attributes = case.some(axis=[case.axis(x.ndim)], epsilon=EPSILONS, stash_type=[1])
    axis = attributes.get("axis", -1) % x.ndim
    scale, bias = (
        case.plain(x.dtype, case.usually(x.shape[axis:], case.narrower(x.shape))) for _ in range(2)
    )
    wanted = [True, case.chance(0.15), case.chance(0.15)]
    y, mean, inverse = case.nodes(case.subject, wanted, x, scale, case.maybe(bias), **attributes)
    case.ort_may_depart = wanted[1] and bool(np.isinf(x.astype(F64)).any())
    gain = amplification(x, tuple(range(axis, x.ndim)), attributes.get("epsilon", 1e-5))
    precision = stashed(x.dtype)
    case.close(y, magnitude=gain * peak(scale) + peak(bias), precision=precision)
    case.close(mean, magnitude=peak(x), precision=precision)
    case.close(inverse, magnitude=gain**2 / max(peak(x), 1e-3), precision=precision)


@operators("RMSNormalization SimplifiedLayerNormalization", turns=2)
def rms_normalization(case: Case) -> None:
    dtype = case.dtype() if case.subject == "RMSNormalization" else case.usually(case.f32_or_f16(), F64)
    x = samples(case, dtype, case.shape(1, 4, empty=False))
    attributes = case.some(axis=[case.axis(x.ndim)], epsilon=EPSILONS, stash_type=[1])
    normalized = x.shape[attributes.get("axis", -1) :]
    scale = case.plain(dtype, case.usually(normalized, case.narrower(x.shape)))
    case.close(case.node(case.subject, x, scale, **attributes), precision=stashed(dtype))


@microsoft("SkipLayerNormalization SkipSimplifiedLayerNormalization", turns=2)
def skip_normalization(case: Case) -> None:
    x = samples(case, case.f32_or_f16(), case.shape(2, 3, empty=False))
    skip = case.plain(
        x.dtype, case.usually(x.shape, x.shape[-2:], (1, *x.shape[1:])) if x.ndim == 3 else x.shape
    )
    scale, shift, bias = (case.plain(x.dtype, x.shape[-1:]) for _ in range(3))
    given_bias, attributes = case.maybe(bias), case.some(epsilon=EPSILONS)
    optional = [given_bias] if "Simplified" in case.subject else [case.maybe(shift), given_bias]
    y, _, _, total = case.nodes(
        case.subject, [True, False, False, case.chance()], x, skip, scale, *optional, **attributes
    )
    summed = x.astype(F64) + skip + (0 if given_bias is None else bias)
    gain = amplification(summed, (-1,), attributes.get("epsilon", 1e-12))
    cancellation = peak(x, skip, bias) / np.maximum(
        np.nan_to_num(np.abs(summed)).max(-1, keepdims=True), 1e-6
    )
    case.close(y, magnitude=gain * (1 + cancellation) * peak(scale) + peak(shift))
    case.close(total, magnitude=peak(x, skip, bias))


@microsoft("EmbedLayerNormalization", turns=2)
def embed_normalization(case: Case) -> None:
    dtype = case.f32_or_f16()
    batch, length, width = case.between(1, 3), case.between(1, 6), case.pick(4, 8, 17, 32)
    has_segments = case.chance(0.7)

    def weights(*shape: int) -> str:
        """ONNX Runtime must know their shapes."""
        return case.constant(case.normal(dtype, shape))

    tables = (weights(11, width), weights(length + 2, width), weights(2, width) if has_segments else None)
    ids = case.integers(I32, (batch, length), 0, 10)
    segment_ids = case.integers(I32, ids.shape, 0, 1) if has_segments else None
    mask = case.maybe((np.arange(length) < case.integers(I32, (batch, 1), 0, length)).astype(I32))
    place_ids = case.maybe(case.integers(I32, (case.pick(1, batch), length), 0, length + 1))
    operands = (ids, segment_ids, *tables, weights(width), weights(width), mask, place_ids)
    attributes = case.some(epsilon=EPSILONS, mask_index_type=[1])
    outputs = case.nodes(case.subject, [True, True, case.chance()], *operands, **attributes)
    case.close(*outputs, magnitude=10)


@operators("BatchNormalization", turns=2)
def batch_normalization(case: Case) -> None:
    x = case.summable(case.dtype(), case.shape(2, 5))
    attributes = case.some(
        epsilon=EPSILONS, momentum=(0.9, 0.5), spatial=(1, 1, 0), training_mode=(0, 0, 0, 1)
    )
    shape = x.shape[1:2] if attributes.get("spatial", 1) else x.shape[1:]
    scale, bias, mean = (case.plain(x.dtype, shape) for _ in range(3))
    variance = case.uniform(x.dtype, shape, 0.05, 2)
    if not x.size:
        attributes.pop("training_mode", None)
    trains = bool(attributes.get("training_mode"))
    y, *running = case.nodes(
        case.subject, [True, trains, trains], x, scale, bias, mean, variance, **attributes
    )
    gain = (
        amplification(x, (0, *range(2, x.ndim)), attributes.get("epsilon", 1e-5))
        if trains
        else 4 * peak(x, mean)
    )
    case.close(y, magnitude=gain * peak(scale) + peak(bias))
    case.close(*running, magnitude=peak(x, mean) ** 2 + 1)


@operators("InstanceNormalization GroupNormalization")
def group_normalization(case: Case) -> None:
    x = samples(case, case.dtype(), case.shape(3, 5, empty=False))
    channels = groups = x.shape[1]
    attributes = case.some(epsilon=EPSILONS, stash_type=[1])
    if case.subject == "GroupNormalization":
        groups = attributes["num_groups"] = case.pick(
            *(it for it in range(1, channels + 1) if channels % it == 0)
        )
    scale, bias = (case.plain(x.dtype, (channels,)) for _ in range(2))
    gain = amplification(x.reshape(len(x), groups, -1), (2,), attributes.get("epsilon", 1e-5))
    gain = gain.repeat(channels // groups, 1).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
    precision = stashed(x.dtype) if case.subject == "GroupNormalization" else None
    y = case.node(case.subject, x, scale, bias, **attributes)
    case.close(y, magnitude=gain * peak(scale) + peak(bias), precision=precision)


@operators("MeanVarianceNormalization")
def mean_variance_normalization(case: Case) -> None:
    axes = case.maybe(sorted(case.axes(4, negative=False)))
    # With two values at least, the variance is not 0. The standard's definition fits only f32.
    x = case.normal(F32, tuple(case.between(2, 5) for _ in range(4)))
    case.close(case.node(case.subject, x, axes=axes), magnitude=amplification(x, tuple(axes or (0, 2, 3)), 0))


@operators("LpNormalization")
def lp_normalization(case: Case) -> None:
    x = case.summable(case.dtype(), case.shape(1, 4))
    case.close(case.node(case.subject, x, **case.some(axis=[case.axis(x.ndim)], p=(1, 2))))


@operators("LRN")
def local_response_normalization(case: Case) -> None:
    x = case.plain(case.dtype(), case.shape(4, 4, empty=False))
    size = case.pick(1, 3, 5)
    attributes = case.some(alpha=(1e-4, 0.1, 1.0), beta=(0.5, 0.75, 1.0), bias=(1.0, 2.0))
    case.close(case.node("LRN", x, size=size, **attributes), magnitude=peak(x) * math.sqrt(size))
