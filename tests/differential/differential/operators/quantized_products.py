"""Matrix products and convolutions of 8-bit and narrower values."""

import math

import numpy as np

from ..case import Case
from ..draw import peak
from ..dtypes import F32, F64, I8, I32, U8, Array, DType, Shape
from ..registry import microsoft, operators
from .linear import product_magnitude, product_shapes, product_sizes
from .quantization import Scheme, packed, requantize
from .windows import convolution, per_channel


def factor_types(case: Case) -> tuple[DType, DType]:
    return case.pick((U8, U8), (U8, U8), (U8, I8), (U8, I8), (I8, I8))


def centred(x: Array, zero: Array | None) -> Array:
    return x.astype(F64) if zero is None else np.asarray(x.astype(F64) - zero)


def column_shape(case: Case, weights: Shape) -> Shape:
    """Of a scale or zero point for all of the weights, or for each of their columns."""
    return case.pick((), (1,), weights[-1:]) if len(weights) == 2 else ()


def fitting(case: Case, dtype: DType, real: Array) -> Scheme:
    """For a result of which most is in range."""
    return Scheme.draw(case, dtype, size=(peak(real) or 1) / 150)


@operators("MatMulInteger", turns=4)
def matmul_integer(case: Case) -> None:
    types, shapes = case.usually(factor_types(case), (I8, U8)), product_shapes(case)
    a, b = map(case.full_range, types, shapes)
    a_zero = case.maybe(case.full_range(a.dtype, case.pick((), (1,))), 0.7)
    b_zero = case.maybe(case.full_range(b.dtype, column_shape(case, b.shape)), 0.7)
    case.exact(case.node(case.subject, a, b, a_zero, b_zero))
    case.standard = lambda: [np.asarray(centred(a, a_zero) @ centred(b, b_zero)).astype(I32)]
    case.agreement_suffices = False


@operators("ConvInteger", turns=4)
def conv_integer(case: Case) -> None:
    window, *shapes = convolution(case)
    x, weights = map(case.full_range, case.usually(factor_types(case), (I8, U8)), shapes)
    x_zero, weights_zero = (case.maybe(case.full_range(it.dtype, ()), 0.7) for it in (x, weights))
    case.exact(case.node(case.subject, x, weights, x_zero, weights_zero, **window.attributes))
    case.standard = lambda: [window.convolve(centred(x, x_zero), centred(weights, weights_zero)).astype(I32)]
    case.agreement_suffices = False


@operators("QLinearMatMul", turns=2)
def quantized_matmul(case: Case) -> None:
    a, b = map(case.full_range, factor_types(case), product_shapes(case, empty=False))
    first, second = Scheme.draw(case, a.dtype), Scheme.draw(case, b.dtype, column_shape(case, b.shape))
    real = first.real(a) @ second.real(b)
    result = fitting(case, a.dtype, real)
    y = case.node(case.subject, a, *first.operands(case), b, *second.operands(case), *result.operands(case))
    requantize(case, y, real, result)
    case.agreement_suffices = False


@operators("QLinearConv", turns=3)
def quantized_conv(case: Case) -> None:
    window, *shapes = convolution(case)
    x, weights = map(case.full_range, factor_types(case), shapes)
    source, kernel = (
        Scheme.draw(case, x.dtype),
        Scheme.draw(case, weights.dtype, case.pick((), weights.shape[:1])),
    )
    # ONNX Runtime wants one zero point for all channels, even where each has its own scale.
    kernel.zero = np.full_like(kernel.zero, kernel.zero.flat[0])
    bias = case.maybe(case.integers(I32, weights.shape[:1], -20_000, 20_000))
    sums = window.convolve(centred(x, source.zero), centred(weights, kernel.zero.flat[0]))
    real = (
        (sums + (0 if bias is None else per_channel(bias, x.ndim)))
        * source.scale
        * per_channel(kernel.scale, x.ndim)
    )
    result = fitting(case, x.dtype, real)
    operands = (x, *source.operands(case), weights, *kernel.operands(case), *result.operands(case), bias)
    requantize(case, case.node(case.subject, *operands, **window.attributes), real, result)
    case.agreement_suffices = False


@microsoft("QGemm", turns=2)
def quantized_gemm(case: Case) -> None:
    rows, terms, columns = product_sizes(case, empty=False)
    a, b = map(case.full_range, factor_types(case), [(rows, terms), (terms, columns)])
    first, second = Scheme.draw(case, a.dtype), Scheme.draw(case, b.dtype, case.pick((), (columns,)))
    bias = case.maybe(case.integers(I32, case.narrower((rows, columns)), -20_000, 20_000))
    attributes = case.some(transA=(0, 1), transB=(0, 1), alpha=(1.0, 0.5))
    sums = centred(a, first.zero) @ centred(b, second.zero) + (0 if bias is None else bias)
    real = sums * first.scale * second.scale * attributes.get("alpha", 1)
    a, b = a.T if attributes.get("transA") else a, b.T if attributes.get("transB") else b
    operands = (a, *first.operands(case), b, *second.operands(case), bias)
    if case.chance():
        result = fitting(case, a.dtype, real)
        requantize(
            case, case.node(case.subject, *operands, *result.operands(case), **attributes), real, result
        )
    else:
        case.close(case.node(case.subject, *operands, **attributes), magnitude=peak(real) / 10)
        case.standard = lambda: [real.astype(F32)]
    case.agreement_suffices = False


def dynamically_quantized(x: Array) -> Array:
    """What is left of `x` after `DynamicQuantizeLinear`."""
    wide = x.astype(F64)
    step = (wide.max(initial=0) - wide.min(initial=0)) / 255 or 1
    return np.asarray(np.rint(wide / step) * step)


@microsoft("MatMulIntegerToFloat DynamicQuantizeMatMul", turns=2)
def matmul_to_float(case: Case) -> None:
    (a_type, b_type), (a_shape, b_shape) = (
        factor_types(case),
        product_shapes(case, vectors=False, empty=False),
    )
    b, second = case.full_range(b_type, b_shape), Scheme.draw(case, b_type, column_shape(case, b_shape))
    b_scale, b_zero = second.operands(case, optional=True)
    bias = case.maybe(case.plain(F32, b_shape[-1:]))
    if case.operator == "DynamicQuantizeMatMul":
        a = case.clear_of_ties(a_shape)
        real, y = dynamically_quantized(a), case.node(case.subject, a, b, b_scale, b_zero, bias)
    else:
        a, first = case.full_range(a_type, a_shape), Scheme.draw(case, a_type)
        a_scale, a_zero = first.operands(case, optional=True)
        real, y = first.real(a), case.node(case.subject, a, b, a_scale, b_scale, a_zero, b_zero, bias)
    case.close(y, magnitude=product_magnitude(real, second.real(b), a_shape[-1]) + peak(bias))
    case.standard = lambda: [(real @ second.real(b) + (0 if bias is None else bias)).astype(F32)]
    case.agreement_suffices = False


@microsoft("MatMulNBits", turns=4)
def matmul_n_bits(case: Case) -> None:
    dtype, bits, block = case.f32_or_f16(), case.usually(4, 8, 2), case.pick(16, 32, 32, 64, 128)
    terms, columns = block * case.between(1, 3) - case.usually(0, 1, 8), case.size()
    blocks = math.ceil(terms / block)
    attributes = case.some(accuracy_level=(0, 1, 4))
    shape = (*case.pick((), (1,), (2,), (2, 2)), case.pick(1, 1, 2, 5, 17), terms)
    if attributes.get("accuracy_level") == 4:
        # That lets an engine round each block of the input to 8 bits, which does these no harm.
        a = (case.integers(F64, shape, -127, 127) / 64).astype(dtype)
        a[..., ::16] = 127 / 64
    else:
        a = case.plain(dtype, shape)
    weights = case.integers(U8, (columns, blocks, block), 0, 2**bits - 1)
    scales, zeros = (
        case.normal(dtype, (columns, blocks), 0.1),
        case.integers(U8, (columns, blocks), 0, 2**bits - 1),
    )
    zero = case.pick(
        None, None, packed(zeros, bits), packed(zeros, bits), zeros.astype(dtype) if bits == 4 else None
    )
    if case.chance(0.3):
        scales, zero = scales.ravel(), None if zero is None else zero.ravel()
    bias = case.maybe(case.plain(dtype, (columns,)), 0.3)
    # At level 4, ONNX Runtime answers with zeros if the weights are constants and their scales are not.
    place = (
        case.constant if attributes.get("accuracy_level") == 4 else case.usually(case.constant, case.place)
    )
    stored = [None if it is None else place(it) for it in (packed(weights, bits), scales, zero)]
    stored += [None, None if bias is None else case.constant(bias)]
    y = case.node(case.subject, a, *stored, K=terms, N=columns, bits=bits, block_size=block, **attributes)
    case.close(y, magnitude=product_magnitude(a, scales, terms) * 2 ** (bits - 1) + peak(bias))
