"""The runs of operators that engines fuse, and near misses that they must leave alone."""

import math

import numpy as np

from ..builder import Operand
from ..case import Case
from ..draw import f32, i64, peak
from ..dtypes import F16, F32, F64, I8, I32, I64, U8, Array, DType, Shape, code
from ..operators.linear import product_magnitude, product_shapes
from ..operators.normalization import EPSILONS, amplification
from ..operators.quantization import Scheme
from ..operators.windows import convolution
from ..registry import family


class Pattern:
    """Writes a pattern. Each part of it has a small chance of being not quite what a fusion expects."""

    def __init__(self, case: Case, dtype: DType | None = None) -> None:
        self.case = case
        self.dtype = dtype or case.usually(F32, F32, F16, F64)
        self._slip = case.pick(0, 0.1, 0.3)
        self._steps: list[str] = []

    def slips(self) -> bool:
        return self.case.chance(self._slip)

    def input(self, array: Array) -> str:
        return self.case.constant(array) if self.case.chance(0.1) else self.case.input(array)

    def weights(self, array: Array) -> str:
        return self.case.input(array) if self.slips() else self.case.constant(array)

    def number(self, value: float) -> str:
        """A scalar constant, or another number, or one whose axes the result must gain."""
        value = value * self.case.pick(1.002, 1.5, 0.5) if self.slips() else value
        return self.weights(
            np.full((1,) * self.case.between(1, 5) if self.slips() else (), value, self.dtype)
        )

    def along_last_axis(self, shape: Shape) -> Array:
        """A vector for the last axis of `shape`, or anything else that broadcasts with it."""
        others = (
            self.case.narrower(shape),
            (*shape[-2:-1], 1),
            (2, *[1] * len(shape[1:]), *shape[-1:]),
            (1,),
            (),
        )
        return self.case.plain(self.dtype, self.case.pick(*others) if self.slips() else shape[-1:])

    def last_axis(self, rank: int) -> int:
        return self.case.axis(rank) if self.slips() else self.case.pick(-1, rank - 1)

    def step(self, operator: str, *operands: Operand, **attributes: object) -> str:
        ordered = self.case.shuffled(operands) if operator in ("Add", "Mul") else operands
        return self.note(self.case.node(operator, *ordered, **attributes))

    def note(self, name: str) -> str:
        self._steps.append(name)
        return name

    def finish(self, magnitude: float | Array, inner_magnitude: float | None = None) -> None:
        """The last step is the output. Another may be one too, or feed one."""
        *inner, last = self._steps
        self.case.close(last, magnitude=magnitude)
        if inner and self.slips():
            name = self.case.pick(*inner)
            name = self.case.node("Identity", name) if self.case.chance() else name
            self.case.close(
                name, magnitude=float(np.max(magnitude)) if inner_magnitude is None else inner_magnitude
            )


@family()
def erf_gelu(case: Case) -> None:
    it = Pattern(case, case.f32_or_f16())
    values = case.summable(it.dtype, case.shape(0, 4))
    x = it.input(values)
    scaled = it.step("Div", x, it.number(2**0.5)) if case.chance() else it.step("Mul", x, it.number(0.5**0.5))
    gate = it.step("Add", it.step("Erf", scaled), it.number(1))
    other = case.input(case.plain(it.dtype, values.shape)) if it.slips() else x
    first, second, third = case.shuffled([other, gate, it.number(0.5)])
    it.step("Mul", it.step("Mul", first, second), third)
    it.finish(2)


@family()
def tanh_gelu(case: Case) -> None:
    it = Pattern(case)
    x = it.input(case.summable(it.dtype, case.shape(0, 4)))
    exponent = case.constant(np.array(2 if it.slips() else 3, it.dtype))
    cube = it.step("Pow", x, exponent) if case.chance(0.7) else it.step("Mul", it.step("Mul", x, x), x)
    inner = it.step("Add", x, it.step("Mul", cube, it.number(0.044715)))
    gate = it.step(
        "Add", it.step("Tanh", it.step("Mul", inner, it.number(math.sqrt(2 / math.pi)))), it.number(1)
    )
    first, second, third = case.shuffled([x, gate, it.number(0.5)])
    it.step("Mul", it.step("Mul", first, second), third)
    it.finish(2)


@family()
def silu(case: Case) -> None:
    it = Pattern(case)
    values = case.summable(it.dtype, case.shape(0, 4))
    x = it.input(values)
    gate = it.step("Sigmoid", it.step("Mul", x, it.number(1.702)) if case.chance() else x)
    it.step("Mul", case.plain(it.dtype, case.narrower(values.shape)) if it.slips() else x, gate)
    it.finish(2)


@family(turns=3)
def written_norm(case: Case) -> None:
    """Layer normalisation, or without its centring RMS normalisation."""
    it = Pattern(case)
    # With all sizes equal, a mean over another axis or without `keepdims` still broadcasts.
    is_cube = case.chance(0.3)
    shape = (case.between(2, 4),) * case.between(1, 3) if is_cube else case.shape(1, 4, empty=False)
    values, epsilon = case.normal(it.dtype, shape), case.pick(*EPSILONS[2 if it.dtype == F16 else 0 :])
    axis, centres = it.last_axis(len(shape)), case.chance()

    def mean(of: str) -> str:
        axes = case.axes(len(shape)) if it.slips() and not centres else [axis]
        keeps = 0 if is_cube and not centres and it.slips() else case.pick(None, 1)
        return it.note(case.with_axes("ReduceMean", of, axes, keepdims=keeps))

    x = it.input(values)
    x = it.step("Sub", x, mean(x)) if centres else x
    exponent = case.constant(np.array(4 if it.slips() else 2, it.dtype))
    square = it.step("Pow", x, exponent) if case.chance(0.7) else it.step("Mul", x, x)
    root = it.step("Sqrt", it.step("Add", mean(square), it.number(epsilon)))
    if case.chance(0.8 if centres else 0.3):
        y = it.step("Div", x, root)
    else:
        y = it.step(
            "Mul", x, it.step("Reciprocal", root) if case.chance() else it.step("Div", it.number(1), root)
        )
    scale, bias = it.along_last_axis(shape), it.along_last_axis(shape)
    y = it.step("Mul", y, it.weights(scale)) if case.chance(0.9) else y
    if case.chance(0.7 if centres else 0.2):
        it.step("Add", y, it.weights(bias))
    # A fourth power magnifies errors again.
    gain = amplification(values, (axis,), epsilon).max() ** 2 if centres else 1
    it.finish(gain * (peak(scale) + 1) + peak(bias))


@family(turns=4)
def dressed_matmul(case: Case) -> None:
    """A product with transposed or scaled factors, and a scale, a bias or an activation after it."""
    it = Pattern(case)
    a, b = (case.plain(it.dtype, shape) for shape in product_shapes(case, empty=False))
    shape = np.matmul(np.empty(a.shape, bool), np.empty(b.shape, bool)).shape

    def scaled(x: str, shape: Shape) -> str:
        if case.chance(0.7):
            return x
        if it.slips():
            return it.step("Mul", x, it.weights(case.uniform(it.dtype, case.narrower(shape), 0.5, 1)))
        value = case.constant(
            np.full((1,) * case.between(0, len(shape)), case.pick(0.125, 0.3, 2, -1), it.dtype)
        )
        return it.step(case.pick("Mul", "Div"), x, value)

    def dressed(array: Array, is_weights: bool) -> str:
        place = it.weights if is_weights else it.input
        if array.ndim < 2 or case.chance(0.6):
            return scaled(place(array), array.shape)
        swapped = [*range(array.ndim - 2), array.ndim - 1, array.ndim - 2]
        order = case.pick(swapped, case.shuffled(range(array.ndim)), None)
        stored = array.T if order is None else array.transpose(np.argsort(order))
        return scaled(it.step("Transpose", place(stored), perm=order), array.shape)

    y = it.step("MatMul", dressed(a, False), dressed(b, case.chance()))
    y = it.step("Mul", y, it.number(0.25)) if case.chance(0.2) else scaled(y, shape)
    bias = it.along_last_axis(shape)
    y = it.step("Add", y, it.weights(bias)) if case.chance(0.6) else y
    if case.chance(0.15):
        it.step("Relu", y)
    it.finish(product_magnitude(a, b, a.shape[-1]) * (1 if it.dtype == F16 else 8) + peak(bias))


@family(turns=2)
def masked_softmax(case: Case) -> None:
    """Softmax after a mask is added, and with the NaN of rows that are all masked replaced."""
    it = Pattern(case)
    shape = case.shape(1, 4, empty=False)
    x = it.input(case.summable(it.dtype, case.narrower(shape) or shape if it.slips() else shape))
    if case.chance(0.8):
        mask = np.zeros(case.pick(shape, case.narrower(shape)), it.dtype)
        x = it.step("Add", x, case.sprinkle(mask, [case.pick(-math.inf, -8)], case.pick(0.3, 0.9)))
    y = it.step("Softmax", x, axis=case.pick(0, -1, None) if it.slips() else -1)
    if case.chance():
        choices = [it.number(1 if it.slips() else 0), y]
        it.step("Where", case.node("IsNaN", y), *(choices[::-1] if it.slips() else choices))
    it.finish(1 if it.dtype == F16 else 0.01, inner_magnitude=10)


@family(turns=3)
def dressed_conv(case: Case) -> None:
    """A convolution with padding before it, and batch normalisation, a bias or an activation after it."""
    it, (window, shape, weights_shape) = Pattern(case, case.f32_or_f16()), convolution(case)
    values, weights = case.plain(it.dtype, shape), case.plain(it.dtype, weights_shape)
    channels, rank, x = len(weights), len(shape), it.input(values)
    if case.chance(0.15):
        pads = [0, 0, *(case.between(0, 1) for _ in window.sizes)]
        x = it.step("Pad", x, case.constant(i64(pads * 2)), case.constant(np.array(it.slips(), it.dtype)))
        window.sizes = tuple(size + 2 * pad for size, pad in zip(window.sizes, pads[2:], strict=True))
    bias = it.weights(case.normal(it.dtype, (channels,))) if case.chance() else None
    y = it.step("Conv", x, it.weights(weights), bias, **window.attributes)
    result = (shape[0], channels, *window.output_sizes())
    for operator in case.shuffled(["BatchNormalization", "Add", "Mul", "Relu", "Clip"])[: case.between(1, 3)]:
        if operator == "BatchNormalization":
            statistics = [it.weights(case.uniform(it.dtype, (channels,), 0.5, 1.5)) for _ in range(4)]
            y = it.step(operator, y, *statistics, epsilon=case.maybe(0.1))
        elif operator in ("Add", "Mul"):
            usual = (*[1] * case.between(0, 1), channels, *[1] * (rank - 2))
            other = case.pick(case.narrower(result), result[-1:], (1, *usual)) if it.slips() else usual
            y = it.step(operator, y, it.weights(case.uniform(it.dtype, other, -1.5, 1.5)))
            if len(other) > rank:
                break
        else:
            y = it.step(
                operator,
                y,
                *([it.weights(np.array(limit, it.dtype)) for limit in (0, 6)] if operator == "Clip" else []),
            )
    it.finish(2 * product_magnitude(values, weights, weights[0].size) + 3)


@family(turns=3)
def dynamic_quantization(case: Case) -> None:
    """What `quantize_dynamic` makes of a product or a convolution."""
    it, is_conv = Pattern(case, F32), case.chance(0.4)
    window, shape, weights_shape = convolution(case)
    if not is_conv:
        shape, weights_shape = product_shapes(case, vectors=False, empty=False)
    values, weights = case.clear_of_ties(shape), case.full_range(case.pick(U8, I8), weights_shape)
    channels = (len(weights), *[1] * len(window.sizes)) if is_conv else weights_shape[-1:]
    each = case.chance(0.4)
    zero = case.full_range(weights.dtype, channels if each and not is_conv and weights.ndim == 2 else ())
    others = ((1,) * case.between(1, 5), window.output_sizes()[-1:] if is_conv else (shape[-2], 1))
    scale = case.uniform(F32, case.pick(*others) if it.slips() else channels if each else (), 0.002, 0.01)

    x, x_scale, x_zero = case.nodes("DynamicQuantizeLinear", [True] * 3, case.input(values))
    operands = (
        x,
        it.weights(weights),
        None if it.slips() else x_zero,
        None if it.slips() else it.weights(zero),
    )
    sums = (
        it.step("ConvInteger", *operands, **window.attributes)
        if is_conv
        else it.step("MatMulInteger", *operands)
    )
    y = it.step("Mul", it.step("Cast", sums, to=code(F32)), it.step("Mul", x_scale, it.weights(scale)))
    if case.chance():
        it.step("Add", y, it.weights(case.normal(F32, channels)))
    it.finish(3 * peak(values) * math.sqrt(weights[0].size if is_conv else shape[-1]) + 1, inner_magnitude=0)


@family(turns=2)
def quantize_dequantize(case: Case) -> None:
    """Pairs of conversions around an operator, which must still round and clamp."""
    it, dtype = Pattern(case, F32), case.pick(U8, I8)

    # With scales that are powers of two every step is exact, so that not even ties may differ.
    def pair(x: Operand, power: int) -> str:
        scale, zero = f32(2.0**power), Scheme.draw(case, dtype).zero
        quantized = it.step("QuantizeLinear", x, it.weights(scale), it.weights(zero))
        if it.slips():
            scale, zero = case.pick((scale * 2, zero), (scale, Scheme.draw(case, dtype).zero))
        return it.step("DequantizeLinear", quantized, it.weights(np.asarray(scale)), it.weights(zero))

    shape = (case.between(1, 5), case.between(1, 33))
    x = pair(it.input(case.plain(F32, shape)), -4)
    operator = case.pick("MatMul", "MatMul", "Add", "Mul", "Relu", "Transpose", "Identity")
    if operator == "MatMul":
        columns = case.size()
        weights = case.full_range(case.pick(U8, I8), (shape[1], columns))
        scales = f32(2.0 ** case.integers(F64, case.pick((), (columns,)), -8, -6))
        zeros = case.full_range(weights.dtype, scales.shape)
        y = it.step("MatMul", x, it.step("DequantizeLinear", *map(it.weights, (weights, scales, zeros))))
    elif operator in ("Add", "Mul"):
        y = it.step(operator, x, pair(case.plain(F32, case.narrower(shape)), -5))
    else:
        y = it.step(operator, x)
    if case.chance(0.7):
        pair(y, case.between(-4, -1))
    it.finish(0)


@family(turns=2)
def repeated_heads(case: Case) -> None:
    """Unsqueeze, Expand and Reshape, as they repeat the heads of keys and values for a product."""
    it = Pattern(case)
    shape, repeats = [case.between(1, 3) for _ in range(4)], case.between(1, 3)
    axis = case.between(0, 3) if it.slips() else 1
    # A new axis before the repeated one tiles it, where one after it interleaves.
    new = axis if it.slips() else axis + 1
    values = case.plain(it.dtype, tuple(shape))
    wide = it.note(case.with_axes("Unsqueeze", it.input(values), [case.usually(new, new - 5)]))
    target = [*shape[:new], repeats, *shape[new:]]
    target = [1 if index != new and it.slips() else size for index, size in enumerate(target)]
    wide = it.step("Expand", wide, it.weights(i64(target)))
    shape[axis] *= repeats
    shape = case.shuffled(shape) if it.slips() else shape
    y = it.step("Reshape", wide, it.weights(i64(shape)))
    if case.chance(0.4):
        y = it.step("Transpose", y, perm=[0, 1, 3, 2])
        shape[2:] = shape[:1:-1]
    if case.chance(0.7):
        batch = tuple(1 if it.slips() else size for size in shape[:2])
        y = it.step("MatMul", case.input(case.normal(it.dtype, (*batch, case.between(1, 4), shape[2]))), y)
        if case.chance(0.4):
            it.step("Mul", y, it.number(0.25))
    it.finish(5 * peak(values))


@family(turns=2)
def identities(case: Case) -> None:
    """Steps that change nothing, or only seem to: adding 0, multiplying by 1, casting there and back."""
    it = Pattern(case, case.pick(F32, F32, F32, F64, I32, I64))
    is_float, shape = it.dtype.kind == "f", case.shape(0, 3)
    x = it.input(case.summable(it.dtype, shape))
    for _ in range(case.between(1, 3)):
        operator, neutral = case.pick(
            ("Add", 0), ("Sub", 0), ("Mul", 1), ("Div", 1), ("Mul", 0), ("Cast", 0), ("Identity", 0)
        )
        if operator == "Cast":
            through = (
                case.pick(it.dtype, F32, F64) if is_float else case.pick(I32, I64, F32, U8, np.dtype(bool))
            )
            x = it.step("Cast", it.step("Cast", x, to=code(through)), to=code(it.dtype))
        elif operator == "Identity":
            x = it.step("Identity", x)
        else:
            wider = case.pick((1,) * case.between(1, 4), (2, *[1] * 3), case.narrower(shape))
            value = neutral + 1e-4 * (is_float and it.slips())
            operands = [x, it.weights(np.full(wider if it.slips() else (), value, it.dtype))]
            is_flipped = (operator == "Sub" or (operator == "Div" and is_float)) and case.chance(0.3)
            x = it.step(operator, *(operands[::-1] if is_flipped else operands))
    it.finish(0)
