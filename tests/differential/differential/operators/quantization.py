"""Conversions to and from quantised values, and the operators that do both around a simple function."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..case import Case
from ..draw import f32, peak
from ..dtypes import F16, F32, F64, I4, I8, I16, I32, I64, U4, U8, U16, Array, DType, Shape, bounds, code
from ..registry import microsoft, operators
from .layout import resized
from .reductions import softmax
from .windows import Window


@dataclass
class Scheme:
    """A scale and a zero point."""

    scale: Array
    zero: Array

    @classmethod
    def draw(cls, case: Case, dtype: DType, shape: Shape = (), size: float = 0.05) -> "Scheme":
        zero = case.integers(dtype, shape, *bounds(dtype)) if case.chance(0.75) else np.zeros(shape, dtype)
        return cls(case.uniform(F32, shape, size / 2, size * 2), zero)

    def real(self, quantized: Array) -> Array:
        return np.asarray((quantized.astype(F64) - self.zero.astype(F64)) * self.scale)

    def operands(self, case: Case, optional: bool = False) -> tuple[Array, Array | None]:
        omits_zero = optional and not self.zero.any() and case.chance()
        return self.scale, None if omits_zero else self.zero


def granularity(case: Case, shape: Shape) -> tuple[Shape, dict[str, Any]]:
    """The shape of the scales, for the whole tensor, each index of an axis or each block along it."""
    is_standard = case.subject == case.operator
    if not shape or (is_standard and case.opset < 13) or case.chance(0.4):
        return (), {}
    axis = case.axis(len(shape))
    attributes: dict[str, Any] = {"axis": None if axis == 1 and is_standard and case.chance() else axis}
    if is_standard and case.opset >= 21 and case.chance():
        block = attributes["block_size"] = case.pick(2, 3, 4, 16)
        return resized(shape, axis, math.ceil(shape[axis] / block)), attributes
    return (shape[axis],), attributes


def spread(values: Array, shape: Shape, attributes: dict[str, Any]) -> Array:
    """Scales or zero points in f64, so that they broadcast to `shape`."""
    axis, values = 1 if attributes.get("axis") is None else attributes["axis"], values.astype(F64)
    if block := attributes.get("block_size"):
        return values.repeat(block, axis).take(range(shape[axis]), axis)
    return values.reshape(resized((1,) * len(shape), axis, values.size)) if attributes else values


def saturated(unrounded: Array, zero: Array, dtype: DType) -> Array:
    return np.asarray(np.clip(np.rint(unrounded) + zero, *bounds(dtype))).astype(dtype)


def quantized_type(case: Case) -> DType:
    has_more = case.opset >= 21 or case.subject != case.operator
    return case.pick(U8, I8, U8, I8, *[U16, I16] * has_more, *[U4, I4] * (case.opset >= 21))


@operators("QuantizeLinear", turns=4)
@microsoft("QuantizeLinear")
def quantize(case: Case) -> None:
    is_standard, target, shape = case.subject == case.operator, quantized_type(case), case.shape(0, 4)
    shape = case.usually(shape, (2, 70))
    dtype = case.usually(F32, F16) if is_standard and case.opset >= 19 else F32
    scales_shape, attributes = granularity(case, shape)
    # Dividing by a power of two is exact, so ties are true ones and must go to the even neighbour.
    is_exact = dtype == F16 or case.chance(0.4)
    scale = (
        np.asarray(2.0 ** case.integers(F64, scales_shape, -5, 1))
        if is_exact
        else case.uniform(F32, scales_shape, 0.01, 0.5)
    )
    scale, zero = scale.astype(dtype), Scheme.draw(case, target, scales_shape).zero
    x = case.wild(dtype, shape, nan=False)
    if dtype == F32 and case.chance(0.3):
        # Beyond i32, where a conversion in SIMD registers wraps before it can saturate.
        x = case.sprinkle(x, [3e9, -3e9, math.inf, -math.inf], 0.2)
    names_type = is_standard and case.opset >= 21 and case.chance(0.3)
    omits_zero = (target == U8 or names_type) and case.chance(0.4)
    zero = np.zeros_like(zero) if omits_zero else zero
    more = {
        "output_dtype": code(target) if names_type else None,
        **(case.some(saturate=(0, 1)) if is_standard else {}),
    }
    y = case.node(case.subject, x, scale, None if omits_zero else zero, **attributes, **more)

    if target in (I4, U4):
        # No tensor of fanin's has 4 bits, so the result goes back to floats as it is.
        y = case.node("DequantizeLinear", y, case.constant(f32(1)))
    unrounded = x / spread(scale, shape, attributes)
    if is_exact:
        case.exact(y)
    else:
        case.rounded(y, unrounded)
    steps = saturated(unrounded, spread(zero, shape, attributes), target)
    case.standard = lambda: [steps.astype(F32) if target in (I4, U4) else steps]


@operators("DequantizeLinear", turns=3)
@microsoft("DequantizeLinear")
def dequantize(case: Case) -> None:
    source, shape = case.usually(quantized_type(case), I32), case.shape(0, 4)
    dtype = case.usually(F32, F16) if case.subject == case.operator and case.opset >= 19 else F32
    scales_shape, attributes = granularity(case, shape)
    scheme = Scheme.draw(case, source, scales_shape)
    zero = None if source == I32 else case.maybe(scheme.zero, 0.8)
    case.close(
        case.node(
            case.subject, case.full_range(source, shape), scheme.scale.astype(dtype), zero, **attributes
        )
    )


@operators("DynamicQuantizeLinear", turns=2)
def dynamic_quantize(case: Case) -> None:
    shape = case.shape(empty=False)
    x = case.pick(case.clear_of_ties(shape), case.normal(F32, shape, 3), case.uniform(F32, shape, 1, 9))
    x = case.usually(x, -np.abs(x), np.zeros_like(x))
    low, high = min(float(x.min()), 0), max(float(x.max()), 0)
    step = (high - low) / 255 or 1
    if abs(low / step % 1 - 0.5) < 1e-3:
        x = np.abs(x)  # A zero point on a tie would move every element.
        step = float(x.max()) / 255
    y, scale, zero = case.nodes(case.subject, [True] * 3, np.asarray(x))
    case.rounded(y, x.astype(F64) / step)
    case.close(scale)
    case.exact(zero)


def requantize(case: Case, name: str, real: Array, scheme: Scheme) -> None:
    """Makes `name` the only output, which by the standard is `real` quantised."""
    unrounded = np.asarray(real / scheme.scale)
    case.rounded(name, unrounded)
    case.standard = lambda: [saturated(unrounded, scheme.zero, scheme.zero.dtype)]


@microsoft("QLinearAdd QLinearMul")
def quantized_arithmetic(case: Case) -> None:
    dtype = case.pick(U8, I8)
    a, b = (case.full_range(dtype, shape) for shape in case.broadcasting(2))
    first, second = Scheme.draw(case, dtype), Scheme.draw(case, dtype)
    combine = np.add if case.operator == "QLinearAdd" else np.multiply
    result = Scheme.draw(case, dtype, size=0.1 if combine is np.add else 0.4)
    operands = (a, *first.operands(case), b, *second.operands(case), *result.operands(case, optional=True))
    requantize(case, case.node(case.subject, *operands), combine(first.real(a), second.real(b)), result)


@microsoft("QLinearSigmoid QLinearLeakyRelu")
def quantized_activation(case: Case) -> None:
    x = case.full_range(case.pick(U8, I8), case.shape())
    source = Scheme.draw(case, x.dtype)
    real, attributes = source.real(x), {}
    if case.operator == "QLinearSigmoid":
        real, result = 1 / (1 + np.exp(-real)), Scheme.draw(case, x.dtype, size=1 / 200)
    else:
        attributes = case.some(alpha=(0.125, 0.5))
        real, result = (
            np.where(real < 0, real * attributes.get("alpha", 0.01), real),
            Scheme.draw(case, x.dtype),
        )
    y = case.node(
        case.subject, x, *source.operands(case, optional=True), *result.operands(case), **attributes
    )
    requantize(case, y, real, result)


@microsoft("QLinearSoftmax")
def quantized_softmax(case: Case) -> None:
    x = case.full_range(case.pick(U8, I8), case.shape(1, 4, empty=False))
    source, axis, opset = Scheme.draw(case, x.dtype, size=0.02), case.axis(x.ndim), case.pick(11, 13)
    result = Scheme(f32(1 / 256), np.array(bounds(x.dtype)[0], x.dtype))
    real = source.real(x)
    real = softmax(real, axis) if opset >= 13 else softmax(real.reshape(math.prod(x.shape[:axis]), -1))
    y = case.node(case.subject, x, *source.operands(case), *result.operands(case), axis=axis, opset=opset)
    requantize(case, y, real.reshape(x.shape), result)


@microsoft("QLinearConcat")
def quantized_concat(case: Case) -> None:
    dtype, shape = case.pick(U8, I8), case.shape(1, 4, empty=False)
    axis, result = case.axis(len(shape)), Scheme.draw(case, dtype)
    parts = [
        (
            case.full_range(dtype, resized(shape, axis, case.between(1, 4))),
            case.usually(Scheme.draw(case, dtype), result),
        )
        for _ in range(case.between(1, 3))
    ]
    operands = [it for x, scheme in parts for it in (x, *scheme.operands(case))]
    y = case.node(case.subject, *result.operands(case), *operands, axis=axis)
    requantize(case, y, np.concatenate([scheme.real(x) for x, scheme in parts], axis), result)


@microsoft("QLinearWhere")
def quantized_where(case: Case) -> None:
    dtype, shapes = case.pick(U8, I8), case.broadcasting(3)
    condition, a, b = (
        case.flags(shapes[0]),
        case.full_range(dtype, shapes[1]),
        case.full_range(dtype, shapes[2]),
    )
    result = Scheme.draw(case, dtype)
    first, second = (case.usually(Scheme.draw(case, dtype), result) for _ in range(2))
    # ONNX Runtime crashes if only some of these are constants.
    place = case.pick(case.constant, case.input)
    of_a, of_b, of_result = ((place(it.scale), place(it.zero)) for it in (first, second, result))
    y = case.node(case.subject, condition, a, *of_a, b, *of_b, *of_result)
    requantize(case, y, np.where(condition, first.real(a), second.real(b)), result)


@microsoft("QLinearAveragePool QLinearGlobalAveragePool")
def quantized_pool(case: Case) -> None:
    window = Window.draw(case, dilates=False, pools=True)
    if "Global" in case.subject:
        window = Window(window.sizes, window.sizes, {})
    else:
        window.attributes |= case.some(count_include_pad=(0, 1))
        window.attributes |= {} if "auto_pad" in window.attributes else case.some(ceil_mode=(0, 1))
    x = case.full_range(
        case.pick(U8, I8), (case.between(1, 2), case.usually(case.between(1, 3), 17), *window.sizes)
    )
    source, result, layout = (
        Scheme.draw(case, x.dtype),
        Scheme.draw(case, x.dtype),
        case.some(channels_last=(0, 1)),
    )
    real = window.pool(source.real(x), "Average")
    if layout.get("channels_last"):
        x, real = np.moveaxis(x, 1, -1), np.moveaxis(real, 1, -1)
    y = case.node(
        case.subject, x, *source.operands(case), *result.operands(case), **window.attributes, **layout
    )
    requantize(case, y, real, result)


def packed(values: Array, bits: int) -> Array:
    """Packs the last axis into bytes, low bits first."""
    each = 8 // bits
    padded = np.pad(values, [*[(0, 0)] * (values.ndim - 1), (0, -values.shape[-1] % each)])
    return np.asarray((padded.reshape(*values.shape[:-1], -1, each) << bits * np.arange(each)).sum(-1), U8)


@microsoft("GatherBlockQuantized", turns=2)
def gather_block_quantized(case: Case) -> None:
    dtype, block = case.pick(I4, U4, U8, U8), case.pick(16, 32)
    shape = (
        *(case.between(1, 5) for _ in range(case.between(1, 2))),
        case.pick(block, 2 * block, 3 * block, block + 8),
    )
    attributes = {
        "block_size": block,
        "gather_axis": case.maybe(0),
        "quantize_axis": case.pick(-1, len(shape) - 1),
    }
    if dtype != U8 and case.chance(0.3):
        attributes |= {"gather_axis": case.axis(len(shape)), "quantize_axis": case.axis(len(shape))}
    axis, size = attributes["quantize_axis"] or 0, shape[attributes["gather_axis"] or 0]
    blocks = resized(shape, axis, math.ceil(shape[axis] / block))
    data, zero = case.full_range(dtype, shape), case.full_range(dtype, blocks)
    if dtype == U8:
        bits = attributes["bits"] = case.pick(4, 8)
        data, zero = (packed(it >> (8 - bits), bits) for it in (data, zero))
    indices = case.integers(case.pick(I32, I64), case.pick((), (3,), (2, 2)), -size, size - 1)
    scales = case.normal(case.f32_or_f16(), blocks, 0.1)
    case.close(
        case.node(case.subject, data, indices, scales, case.maybe(zero), **attributes), magnitude=peak(scales)
    )
