"""Operators that work on each element alone."""

import math

import numpy as np

from ..case import Case
from ..draw import peak
from ..dtypes import BF16, BOOL, BY_NAME, F16, F32, F64, I32, I64, Array, DType, Shape, bounds, code, is_float
from ..registry import family, microsoft, operators

SLOPES = (0.01, 0.2, 0.5, 1.0, 2.0, -0.5, 0.0)
POSITIVE = (0.5, 1.0, 1.5, 2.0)


def without_least(x: Array) -> Array:
    """The least signed integer has no negative."""
    return np.where(x == bounds(x.dtype)[0], x.dtype.type(1), x) if x.dtype.kind == "i" else x


@operators("Abs Neg Sign Ceil Floor Round Relu Not BitwiseNot")
def exact_unary(case: Case) -> None:
    x = case.wild(case.dtype(), case.shape())
    case.exact(case.node(case.subject, without_least(x) if case.subject in ("Abs", "Neg") else x))


@operators("IsNaN IsInf")
def classify(case: Case) -> None:
    x = case.sprinkle(case.wild(case.dtype("T1"), case.shape()), [math.nan, math.inf, -math.inf], 0.3)
    case.exact(case.node(case.subject, x, **case.some(detect_negative=(0, 1), detect_positive=(0, 1))))


@operators("Acos Acosh Asin Asinh Atan Atanh Cosh Exp Log Reciprocal Sinh Softsign Sqrt Tan")
def function(case: Case) -> None:
    x = case.wild(case.dtype(), case.shape())
    if case.subject in ("Acosh", "Log", "Sqrt") and case.chance(0.7):
        x = np.abs(x)
    case.close(case.node(case.subject, x))


@operators("Cos Sin Erf Sigmoid Tanh Softplus")
def approximated(case: Case) -> None:
    """Engines fit these with polynomials, whose error is a share of 1 and not of the result."""
    dtype = case.dtype()
    x = case.wild(dtype if is_float(dtype) else F32, case.shape())
    case.close(case.node(case.subject, x), magnitude=0.1)


def gate_magnitude(x: Array) -> Array:
    """For `x * gate(x)`, where the gate is approximated. Far below 0 the gate is shut for good."""
    return np.asarray(0.1 * np.clip(np.nan_to_num(np.abs(x.astype(F64))), 1, 100))


@operators("Elu Selu Celu Gelu HardSigmoid HardSwish LeakyRelu Mish Swish ThresholdedRelu")
def activation(case: Case) -> None:
    x = case.wild(case.f32_or_f16() if case.subject == "HardSwish" else case.dtype(), case.shape())
    alphas = POSITIVE if case.subject in ("Celu", "Selu") else SLOPES
    attributes = case.some(alpha=alphas, beta=(0.0, 0.5, 0.6), gamma=POSITIVE, approximate=("none", "tanh"))
    is_linear = case.subject in ("LeakyRelu", "ThresholdedRelu")
    case.close(case.node(case.subject, x, **attributes), magnitude=0 if is_linear else gate_magnitude(x))


@microsoft("Gelu QuickGelu FastGelu BiasGelu")
def fused_activation(case: Case) -> None:
    x = case.wild(case.f32_or_f16(), case.shape(1))
    has_bias = case.operator == "BiasGelu" or (case.operator == "FastGelu" and case.chance())
    bias = case.plain(x.dtype, x.shape[-1:]) if has_bias else None
    attributes = case.some(alpha=(1.0, 1.702, -0.5)) if case.operator == "QuickGelu" else {}
    case.close(case.node(case.subject, x, bias, **attributes), magnitude=gate_magnitude(x) + peak(bias))


@operators("Shrink")
def shrink(case: Case) -> None:
    dtype, shape = case.dtype(), case.shape()
    x = case.wild(dtype, shape) if is_float(dtype) else case.plain(dtype, shape)
    biases = (0.0, 0.5, 1.5) if is_float(dtype) else (0.0, 1.0)
    case.close(case.node("Shrink", x, **case.some(bias=biases, lambd=(0.0, 1.0, 1.5))))


@operators("Clip", turns=2)
def clip(case: Case) -> None:
    x = case.wild(case.dtype(), case.shape())
    if case.opset < 11:
        case.exact(case.node("Clip", x, **case.some(min=(-1.0, 0.0, 0.5), max=(0.5, 1.0, 6.0))))
        return
    limits = case.wild(x.dtype, (2,), nan=False)
    low, high = case.usually(np.sort(limits), limits)
    least, most = case.maybe(np.array(low), 0.7), case.maybe(np.array(high), 0.7)
    case.exact(case.node("Clip", x, least, most))
    case.ort_may_depart = case.opset == 11 and x.dtype == F16
    if case.ort_may_depart:
        limit = np.finfo(np.float16).max
        raised = np.maximum(x, -limit if least is None else least)
        case.standard = lambda: [np.minimum(raised, limit if most is None else most)]


@operators("Add Sub Mul", turns=2)
def arithmetic(case: Case) -> None:
    dtype, shapes = case.dtype(), case.broadcasting(2)
    if dtype.kind == "i":
        most = bounds(dtype)[1]
        limit = math.isqrt(most) if case.subject == "Mul" else most // 2
        # Operands that fit in 32 bits while the result does not.
        limit = case.pick(limit, min(limit, 2**31 - 1))
        a, b = (
            case.integers(dtype, it, -limit, limit) if case.chance(0.4) else case.plain(dtype, it)
            for it in shapes
        )
    else:
        a, b = (case.wild(dtype, shape) for shape in shapes)
    case.close(case.node(case.subject, a, b))


@operators("Div Mod", turns=2)
def division(case: Case) -> None:
    dtype = case.dtype()
    a, b = (case.wild(dtype, shape) for shape in case.broadcasting(2))
    if not is_float(dtype):
        a, b = without_least(a), np.where(b == 0, dtype.type(3), b)
    attributes = case.some(fmod=(0, 1))
    if case.subject == "Mod" and is_float(dtype) and case.opset < 28:
        attributes = {"fmod": 1}
    case.close(case.node(case.subject, a, b, **attributes))


@operators("Pow", turns=2)
def power(case: Case) -> None:
    dtype = case.dtype()
    exponent_type = case.dtype("T1") if case.opset >= 12 and case.chance() else dtype
    shape, exponent_shape = case.broadcasting(2)
    if not is_float(dtype):
        highest = case.pick(2, 3, 9)
        limit = case.pick(9, int(bounds(dtype)[1] ** (1 / highest)) - 1)
        x = case.integers(dtype, shape, -limit, limit)
        exponent = case.integers(exponent_type, exponent_shape, 0, highest)
    else:
        x, exponent = case.wild(dtype, shape), case.plain(exponent_type, exponent_shape)
        if is_float(exponent_type) and case.chance(0.4):
            exponent = np.array(case.pick(2, 3, 0.5, -0.5, -1, 0, 1), exponent_type)
    case.close(case.node("Pow", x, exponent))
    # For a single exponent of 0.5, `np.power` takes a root, which differs at minus infinity.
    wide = [it.astype(F64 if is_float(dtype) else I64) for it in (x, exponent)]
    case.standard = lambda: [(np.float_power if is_float(dtype) else np.power)(*wide).astype(dtype)]


@operators("Equal Greater GreaterOrEqual Less LessOrEqual And Or Xor BitwiseAnd BitwiseOr BitwiseXor")
def exact_binary(case: Case) -> None:
    dtype = case.dtype()
    a, b = (case.wild(dtype, shape) for shape in case.broadcasting(2))
    if dtype != BOOL and a.size and case.chance(0.3):
        # Equal or next to each other, so that a narrower type cannot tell them apart.
        b = case.sprinkle(b, a.ravel().tolist(), 0.8)
        b = np.asarray(
            np.nextafter(b, case.pick(b, -b)) if is_float(dtype) else b ^ case.integers(dtype, b.shape, 0, 1)
        )
    case.exact(case.node(case.subject, a, b))


@operators("BitShift")
def shift(case: Case) -> None:
    dtype, (shape, amounts_shape) = case.dtype(), case.broadcasting(2)
    beyond = 3 if case.opset >= 28 else 0
    amounts = case.integers(dtype, amounts_shape, -beyond, 8 * dtype.itemsize - 1 + beyond)
    case.exact(case.node("BitShift", case.wild(dtype, shape), amounts, direction=case.pick("LEFT", "RIGHT")))


@operators("Max Min Sum Mean")
def variadic(case: Case) -> None:
    dtype, count = case.dtype(), case.between(1, 4)
    shapes = case.broadcasting(count) if case.opset >= 8 else [case.shape()] * count
    if case.subject in ("Max", "Min"):
        case.exact(case.node(case.subject, *(case.wild(dtype, shape) for shape in shapes)))
    else:
        terms = [case.summable(dtype, shape) for shape in shapes]
        case.close(case.node(case.subject, *terms), magnitude=peak(*terms))


@operators("PRelu")
def prelu(case: Case) -> None:
    x = case.summable(case.dtype(), case.shape())
    case.close(case.node("PRelu", x, case.summable(x.dtype, case.narrower(x.shape))))


@operators("Where", turns=2)
def where(case: Case) -> None:
    dtype, (condition, *shapes) = case.dtype(), case.broadcasting(3)
    case.exact(case.node("Where", case.flags(condition), *(case.wild(dtype, shape) for shape in shapes)))


def castable(case: Case, source: DType, target: DType, shape: Shape) -> Array:
    if not is_float(source) or is_float(target) or target == BOOL:
        return case.wild(source, shape)
    low, high = bounds(target)
    x = case.uniform(F64, shape, low, high) if case.chance(0.3) else case.wild(F64, shape)
    x = x.astype(source)
    whole = np.trunc(x.astype(F64))
    return np.where((whole >= low) & (whole < high), x, source.type(1.75))


@operators("Cast", turns=5)
@operators("CastLike")
def cast(case: Case) -> None:
    options = [it for it in BY_NAME.values() if it != BF16 or case.opset >= 13]
    source, target = case.pick(F32, *options), case.pick(F16, *options)
    x = castable(case, source, target, case.shape())
    # ONNX Runtime takes `saturate=0` only for 8-bit floats.
    attributes = case.some(saturate=[1])
    if case.subject == "Cast":
        case.exact(case.node("Cast", x, to=code(target), **attributes))
    else:
        case.exact(case.node("CastLike", x, case.plain(target, case.shape(0, 1)), **attributes))


@family()
def cast_there_and_back(case: Case) -> None:
    """An engine that lacks the type in the middle must still round or wrap to it."""
    outer = case.pick(F32, F32, F64, I32, I64)
    middle = case.pick(F16, F16, BF16, *BY_NAME.values())
    x = castable(case, outer, middle, case.shape())
    if not is_float(outer) and is_float(middle):
        x = np.asarray(x % 60_000)  # The way back must be defined too.
    case.exact(case.node("Cast", case.node("Cast", x, to=code(middle)), to=code(outer)))
    case.standard = lambda: [x.astype(middle).astype(outer)]


@operators("BitCast")
def bit_cast(case: Case) -> None:
    source = case.dtype("T1")
    same_width = [it for it in BY_NAME.values() if it.itemsize == source.itemsize and it not in (BOOL, BF16)]
    x = case.wild(source, case.shape(), nan=False)
    case.exact(case.node("BitCast", x, to=code(case.pick(*same_width))))
