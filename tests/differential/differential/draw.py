"""Seeded choices, shapes and tensors, with a bias towards what breaks engines."""

import math
import random
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .dtypes import BOOL, F32, F64, I64, Array, DType, Shape, bounds, is_float, largest, smallest

T = TypeVar("T")

# Around the widths of SIMD registers, and the tiles and blocks of matrix products.
LONG_SIZES = (7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 129, 257)
MOST_ELEMENTS = 3000
SPECIAL = (math.nan, math.inf, -math.inf, -0.0, 0.0)
# Where exponentials overflow, and where f16, f32 and the integer types run out.
THRESHOLDS = (1e-20, 1e-7, 1e-4, 20, 89, 104, 710, 2049, 65520, 2**24 + 1, 1_700_000_060, 3e9, 1e20, 1e200)


def f32(values: ArrayLike) -> Array:
    return np.array(values, F32)


def i64(values: ArrayLike) -> Array:
    return np.array(values, I64)


def peak(*arrays: Array | None) -> float:
    """The greatest finite magnitude among them."""
    sizes = (np.abs(array.astype(F64)) for array in arrays if array is not None)
    return max((float(np.max(size, where=np.isfinite(size), initial=0)) for size in sizes), default=0)


class Draw:
    def __init__(self, seed: str) -> None:
        self.choices = random.Random(seed)
        self.numbers = np.random.default_rng(self.choices.getrandbits(64))

    def chance(self, probability: float = 0.5) -> bool:
        return self.choices.random() < probability

    def pick(self, *options: T) -> T:
        return self.choices.choice(options)

    def maybe(self, value: T, probability: float = 0.5) -> T | None:
        return value if self.chance(probability) else None

    def usually(self, usual: T, *others: T) -> T:
        return usual if self.chance(0.85) else self.pick(*others)

    def between(self, low: int, high: int) -> int:
        """Both ends are included."""
        return self.choices.randint(low, high)

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return self.choices.sample(items, len(items))

    def size(self, empty: bool = False) -> int:
        if empty and self.chance(0.03):
            return 0
        return self.pick(*LONG_SIZES) if self.chance(0.12) else self.between(1, 5)

    def shape(self, least_rank: int = 0, most_rank: int = 5, empty: bool = True) -> Shape:
        rank = self.between(least_rank, most_rank)
        while True:
            shape = tuple(self.size(empty) for _ in range(rank))
            if math.prod(max(size, 1) for size in shape) <= MOST_ELEMENTS:
                return shape

    def narrower(self, shape: Shape) -> Shape:
        """A shape that broadcasts to `shape`."""
        if self.chance(0.3):
            return shape
        tail = shape[self.between(0, len(shape)) :]
        return tuple(1 if self.chance(0.3) else size for size in tail)

    def broadcasting(self, count: int) -> list[Shape]:
        """Shapes that broadcast with each other."""
        whole = self.shape()
        first = whole if self.chance() else self.narrower(whole)
        return self.shuffled([first, *(self.narrower(whole) for _ in range(count - 1))])

    def axis(self, rank: int, negative: bool = True) -> int:
        return self.between(-rank if negative else 0, rank - 1)

    def axes(self, rank: int, negative: bool = True, least: int = 1) -> list[int]:
        """Distinct, and in any order."""
        chosen = self.shuffled(range(rank))[: self.between(min(least, rank), rank)]
        return [axis - rank if negative and self.chance(0.4) else axis for axis in chosen]

    def integers(self, dtype: DType, shape: Shape, low: int, high: int) -> Array:
        """Both ends are included, as far as the type has them."""
        if not is_float(dtype):
            least, most = bounds(dtype)
            low, high = max(low, least), min(high, most)
        wide = np.uint64 if high >= 2**63 else np.int64
        return np.array(self.numbers.integers(low, high, shape, wide, endpoint=True)).astype(dtype)

    def uniform(self, dtype: DType, shape: Shape, low: float, high: float) -> Array:
        return np.array(self.numbers.uniform(low, high, shape)).astype(dtype)

    def normal(self, dtype: DType, shape: Shape, spread: float = 1) -> Array:
        return np.array(self.numbers.normal(0, spread, shape)).astype(dtype)

    def flags(self, shape: Shape, probability: float = 0.5) -> Array:
        return np.array(self.numbers.random(shape) < probability)

    def full_range(self, dtype: DType, shape: Shape) -> Array:
        """Integers, now and then crowded at the type's ends, where products saturate."""
        low, high = bounds(dtype)
        values = self.integers(dtype, shape, low, high)
        return self.sprinkle(values, [low, high, high - 1], 0.7) if self.chance(0.3) else values

    def plain(self, dtype: DType, shape: Shape) -> Array:
        """Small and finite. Floats are often whole or halves, which gives ties and tempts folding."""
        if dtype == BOOL:
            return self.flags(shape)
        if not is_float(dtype):
            return self.integers(dtype, shape, -9, 9)
        if self.chance(0.65):
            return self.normal(dtype, shape, self.pick(0.3, 1, 1, 3))
        return np.array(self.integers(F64, shape, -6, 6) / self.pick(1, 1, 2)).astype(dtype)

    def summable(self, dtype: DType, shape: Shape, limit: int = 9) -> Array:
        """Sometimes with NaN and infinities, or with integers up to `limit`: the order of a sum is moot."""
        values = self.plain(dtype, shape)
        if dtype == BOOL or self.chance(0.8):
            return values
        if is_float(dtype):
            return self.sprinkle(values, SPECIAL, self.pick(0.02, 0.2))
        return self.integers(dtype, shape, -limit, limit)

    def wild(self, dtype: DType, shape: Shape, nan: bool = True) -> Array:
        """Sometimes with anything that the type holds."""
        values = self.plain(dtype, shape)
        if dtype == BOOL or self.chance(0.65):
            return values
        if is_float(dtype):
            sizes = [*(it for it in THRESHOLDS if it < largest(dtype)), largest(dtype), smallest(dtype)]
            extremes = [sign * size for size in sizes for sign in (1, -1)]
            special = SPECIAL if nan else SPECIAL[1:]
            return self.sprinkle(values, self.pick(special, extremes, [*special, *extremes]), 0.4)
        low, high = bounds(dtype)
        edges = [
            sign * 2**bits + step for bits in (24, 31, 32, 53) for sign in (1, -1) for step in (-1, 0, 1)
        ]
        if self.chance():
            return self.sprinkle(values, [low, high, *(it for it in edges if low <= it <= high)], 0.4)
        return self.full_range(dtype, shape)

    def sprinkle(self, values: Array, options: Sequence[float], share: float) -> Array:
        replacements = np.array(options, values.dtype)[self.numbers.integers(len(options), size=values.shape)]
        return np.where(self.flags(values.shape, share), replacements, values)

    def clear_of_ties(self, shape: Shape) -> Array:
        """Floats that `DynamicQuantizeLinear` rounds the same way, however it divides."""
        steps = self.integers(F64, shape, 1, 254) + self.uniform(F64, shape, -0.3, 0.3)
        zero = self.between(0, 255)
        if steps.size == 1:
            return self.normal(F32, shape)
        steps.flat[self.choices.sample(range(steps.size), 2)] = (0, 255)
        return f32((steps - zero) * self.choices.uniform(0.003, 0.02))
