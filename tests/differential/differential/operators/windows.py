"""Convolutions and pooling."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..case import Case
from ..draw import i64, peak
from ..dtypes import F32, F64, Array, Shape
from ..registry import microsoft, operators
from .linear import ACTIVATIONS, product_magnitude


@dataclass
class Window:
    """A kernel that slides over the spatial axes of an input, and the attributes that say how."""

    sizes: Shape
    kernel: Shape
    attributes: dict[str, Any]

    @classmethod
    def draw(cls, case: Case, dilates: bool = True, pools: bool = False) -> "Window":
        rank = case.pick(1, 1, 2, 2, 2, 2, 3)
        kernel = case.usually(
            tuple(case.between(1, 3) for _ in range(rank)), (1,) * rank, (3,) * rank, (5,) * min(rank, 2)
        )
        attributes: dict[str, Any] = {}
        if case.chance():
            attributes["strides"] = [case.between(1, 3) for _ in kernel]
        if dilates and case.chance(0.3):
            attributes["dilations"] = [case.between(1, 2) for _ in kernel]
        if pools or case.chance():
            attributes["kernel_shape"] = list(kernel)
        padding = case.pick(None, "pads", "pads", "pads", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        if padding not in (None, "pads"):
            attributes["auto_pad"] = padding
        if padding == "pads" or (padding == "NOTSET" and case.chance()):
            attributes["pads"] = [case.between(0, size - 1 if pools else 2) for size in kernel * 2]
        if not pools and padding in ("SAME_UPPER", "SAME_LOWER"):
            attributes.pop("dilations", None)  # ONNX Runtime refuses to convolve with both.
        window = cls((), kernel, attributes)
        sizes = [reach + case.between(0, 5) for reach in window.reaches]
        if len(kernel) < 3 and case.chance(0.15):
            sizes[-1] += case.pick(12, 29, 62)
        if not pools and padding in ("SAME_UPPER", "SAME_LOWER") and case.chance(0.2):
            sizes[0] = 1
        window.sizes = tuple(sizes)
        return window

    def each(self, key: str) -> list[int]:
        return list(self.attributes.get(key, [1] * len(self.kernel)))

    @property
    def reaches(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.each("dilations"), strict=True)]

    def padding(self, axis: int) -> tuple[int, int]:
        mode, size, stride = self.attributes.get("auto_pad", ""), self.sizes[axis], self.each("strides")[axis]
        if not mode.startswith("SAME"):
            pads = self.attributes.get("pads", [0] * 6)
            return pads[axis], pads[axis + len(self.kernel)]
        total = max((math.ceil(size / stride) - 1) * stride + self.reaches[axis] - size, 0)
        less, more = total // 2, total - total // 2
        return (less, more) if mode == "SAME_UPPER" else (more, less)

    def taps(self, axis: int) -> list[list[int]]:
        """For each output along an axis, the positions that it reads, those in the padding included."""
        size, stride, reach = self.sizes[axis], self.each("strides")[axis], self.reaches[axis]
        before, after = self.padding(axis)
        rounded = math.ceil if self.attributes.get("ceil_mode") else math.floor
        count = rounded((size + before + after - reach) / stride) + 1
        starts = [index * stride - before for index in range(count)]
        if self.attributes.get("ceil_mode") and starts[-1] >= size:
            starts.pop()
        return [list(range(it, min(it + reach, size + after), self.each("dilations")[axis])) for it in starts]

    def pool(self, x: Array, kind: str) -> Array:
        """In f64, and by the standard's formulas. ONNX's evaluator drops NaN, which it pads with."""
        y, p = x.astype(F64), self.attributes.get("p", 2)
        y = np.abs(y) ** p if kind == "Lp" else y
        for axis, size in enumerate(self.sizes):
            outputs = []
            for taps in self.taps(axis):
                inside = y.take([tap for tap in taps if 0 <= tap < size], axis + 2)
                count = len(taps) if self.attributes.get("count_include_pad") else inside.shape[axis + 2]
                combined = inside.max(axis + 2) if kind == "Max" else inside.sum(axis + 2)
                outputs.append(combined / count if kind == "Average" else combined)
            y = np.stack(outputs, axis + 2)
        return np.asarray(y ** (1 / p)) if kind == "Lp" else y

    def places_of_maxima(self, x: Array) -> Array:
        """The first in each window, as an index into all of `x`."""
        area = math.prod(self.sizes)
        numbers = np.arange(area).reshape(
            self.sizes, order="F" if self.attributes.get("storage_order") else "C"
        )
        inside = [
            [[it for it in taps if 0 <= it < size] for taps in self.taps(axis)]
            for axis, size in enumerate(self.sizes)
        ]
        planes = x.reshape(-1, *self.sizes)
        places = [
            index * area + numbers[np.ix_(*taps)].flat[plane[np.ix_(*taps)].argmax()]
            for index, plane in enumerate(planes)
            for taps in itertools.product(*inside)
        ]
        return i64(places).reshape(*x.shape[:2], *self.output_sizes())

    def convolve(self, x: Array, weights: Array) -> Array:
        """In f64, which is exact for quantised values."""
        rank, groups = len(self.kernel), self.attributes.get("group", 1)
        x = np.pad(x.astype(F64), [(0, 0), (0, 0), *map(self.padding, range(rank))])
        taps = [np.array(self.taps(axis)) + self.padding(axis)[0] for axis in range(rank)]
        sizes = [len(it) for it in taps]
        y = np.zeros((len(x), groups, len(weights) // groups, math.prod(sizes)))
        matrices = weights.astype(F64).reshape(groups, -1, weights.shape[1], math.prod(self.kernel))
        for index, offsets in enumerate(itertools.product(*map(range, self.kernel))):
            seen = x[:, :, *np.ix_(*(it[:, offset] for it, offset in zip(taps, offsets, strict=True)))]
            y += matrices[..., index] @ seen.reshape(len(x), groups, weights.shape[1], math.prod(sizes))
        return y.reshape(len(x), len(weights), *sizes)

    def output_sizes(self) -> Shape:
        return tuple(len(self.taps(axis)) for axis in range(len(self.kernel)))


def convolution(case: Case, empty: bool = False) -> tuple[Window, Shape, Shape]:
    """A window, and the shapes of the input and the weights."""
    window = Window.draw(case)
    groups = case.pick(1, 1, 1, 2, 3, 8)
    inputs, outputs = (case.usually(case.between(1, 3), 1, 9 if groups > 1 else 17) for _ in range(2))
    if groups > 1 and case.chance(0.4):
        inputs = outputs = 1  # Engines have a kernel of their own for this.
    if groups > 1 or case.chance(0.3):
        window.attributes["group"] = groups
    batch = 0 if empty and case.chance(0.02) else case.between(1, 2)
    return window, (batch, groups * inputs, *window.sizes), (groups * outputs, inputs, *window.kernel)


def per_channel(values: Array, rank: int) -> Array:
    """Lines up a scalar or a vector with the second of `rank` axes."""
    return values.reshape(-1, *[1] * (rank - 2))


@operators("Conv", turns=5)
def conv(case: Case) -> None:
    dtype, (window, shape, weights_shape) = case.dtype(), convolution(case, empty=True)
    x, weights = case.summable(dtype, shape), case.plain(dtype, weights_shape)
    bias = case.maybe(case.plain(dtype, weights_shape[:1]))
    y = case.node("Conv", x, weights, bias, **window.attributes)
    case.close(y, magnitude=product_magnitude(x, weights, weights[0].size) + peak(bias))
    offset = 0 if bias is None else per_channel(bias, x.ndim)
    case.standard = lambda: [(window.convolve(x, weights) + offset).astype(dtype)]


@microsoft("FusedConv")
def fused_conv(case: Case) -> None:
    window, shape, weights_shape = convolution(case)
    x, weights = case.plain(F32, shape), case.plain(F32, weights_shape)
    bias = case.maybe(case.plain(F32, weights_shape[:1]))
    residual = case.maybe(case.plain(F32, (shape[0], weights_shape[0], *window.output_sizes())), 0.3)
    activation, parameters = case.pick(*ACTIVATIONS.items(), ("Clip", [-1.0, 2.0]))
    attributes = {"activation": activation, "activation_params": parameters or None, **window.attributes}
    y = case.node(case.subject, x, weights, bias, residual, **attributes)
    case.close(y, magnitude=product_magnitude(x, weights, weights[0].size) + peak(bias, residual) + 0.1)


@operators("ConvTranspose", turns=3)
def conv_transpose(case: Case) -> None:
    dtype, (window, shape, (outputs, inputs, *kernel)) = case.dtype(), convolution(case)
    attributes, strides = window.attributes, window.each("strides")
    if case.chance(0.3):
        attributes["output_padding"] = [case.between(0, stride - 1) for stride in strides]
    if "pads" in attributes:
        attributes["pads"] = [
            min(pad, reach - 1) for pad, reach in zip(attributes["pads"], window.reaches * 2, strict=True)
        ]
    elif attributes.get("auto_pad") != "VALID" and case.chance(0.25):
        whole = [
            (size - 1) * stride + reach
            for size, stride, reach in zip(window.sizes, strides, window.reaches, strict=True)
        ]
        attributes["output_shape"] = [max(size - case.between(0, 2), 1) for size in whole]
    x = case.summable(dtype, shape)
    weights = case.plain(dtype, (shape[1], outputs * inputs // shape[1], *kernel))
    bias = case.maybe(case.plain(dtype, (outputs,)))
    y = case.node("ConvTranspose", x, weights, bias, **attributes)
    case.close(y, magnitude=product_magnitude(x, weights, inputs * math.prod(kernel)) + peak(bias))


@operators("MaxPool AveragePool", turns=3)
@operators("LpPool")
def pool(case: Case) -> None:
    kind = case.subject.removesuffix("Pool")
    window = Window.draw(case, dilates=case.opset >= {"Max": 10, "Average": 19, "Lp": 18}[kind], pools=True)
    window.attributes |= case.some(count_include_pad=(0, 1), p=(1, 2, 3))
    # With `auto_pad`, the standard has given the size in two ways that disagree.
    if window.attributes.get("auto_pad") != "VALID":
        window.attributes |= case.some(ceil_mode=(0, 1))
    dtype, shape = case.dtype(), (case.between(1, 2), case.usually(case.between(1, 3), 9, 17), *window.sizes)
    if kind == "Max" and case.opset >= 8 and case.chance(0.3):
        x = case.plain(dtype, shape)
        window.attributes |= case.some(storage_order=(0, 1))
        case.exact(*case.nodes("MaxPool", [True, True], x, **window.attributes))
        case.standard = lambda: [window.pool(x, kind).astype(dtype), window.places_of_maxima(x)]
        return
    x = case.wild(dtype, shape) if kind == "Max" else case.summable(dtype, shape)
    y = case.node(case.subject, x, **window.attributes)
    if kind == "Max":
        case.exact(y)
    else:
        case.close(y, magnitude=peak(x))
    case.standard = lambda: [window.pool(x, kind).astype(dtype)]


@operators("GlobalMaxPool GlobalAveragePool GlobalLpPool")
def global_pool(case: Case) -> None:
    kind = case.subject.removeprefix("Global").removesuffix("Pool")
    x = case.summable(case.dtype(), case.shape(3, 5, empty=False))
    window = Window(x.shape[2:], x.shape[2:], case.some(p=(1, 2, 3)))
    case.close(case.node(case.subject, x, **window.attributes), magnitude=0 if kind == "Max" else peak(x))
    case.standard = lambda: [window.pool(x, kind).astype(x.dtype)]
