"""A graph that grows at random while NumPy follows its values.

Knowing the values keeps every step defined and finite. Knowing how far an engine may have drifted from
them gives each output its tolerance, and keeps steps such as `Floor` to values that cannot have drifted.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..case import Case
from ..compare import RELATIVE_ERROR
from ..draw import MOST_ELEMENTS, peak
from ..dtypes import BOOL, F64, Array, DType, Shape, bounds, is_float

LARGEST_FLOAT = 2000


class Unfit(Exception):
    """This step does not suit this value. Another is tried."""


def require(condition: object) -> None:
    if not condition:
        raise Unfit


@dataclass(frozen=True)
class Value:
    name: str
    array: Array
    # How far an engine's elements may be from these.
    drift: float = 0

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def wide(self) -> Array:
        return self.array.astype(F64)


class Web:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.values: list[Value] = []
        self._computed: list[Value] = []
        self._used: set[str] = set()

    def input(self, array: Array) -> Value:
        self.values.append(Value(self.case.input(array), array))
        return self.values[-1]

    def constant(self, array: Array) -> Value:
        return Value(self.case.constant(array), np.asarray(array))

    def recent(self) -> Value:
        return self.values[-1] if self.case.chance(0.6) else self.case.pick(*self.values)

    def partner(self, x: Value) -> Value:
        """A value of the same type that broadcasts with `x`, old if there is one or else new."""
        old = [it for it in self.values if it.dtype == x.dtype and _broadcast(it.shape, x.shape)]
        if old and self.case.chance():
            return self.case.pick(*old)
        shape = self.case.usually(self.case.narrower(x.shape), (1,), (1, 1), (2,) + (1,) * len(x.shape))
        if x.dtype.kind == "i" and self.case.chance(0.1):
            return self.constant(self.case.integers(x.dtype, shape, 50_000, 3_000_000))
        return self.constant(self.case.plain(x.dtype, shape))

    def move(self, operator: str, operands: list[Value], result: ArrayLike, **attributes: Any) -> Value:
        """Adds a step that only moves, chooses or compares elements."""
        array = np.asarray(result)
        drift = max(it.drift for it in operands) if is_float(array.dtype) else 0
        return self._add(operator, operands, array, drift, attributes)

    def compute(
        self,
        operator: str,
        operands: list[Value],
        result: ArrayLike,
        drift: float,
        dtype: DType | None = None,
        **attributes: Any,
    ) -> Value:
        """Adds a step whose result is given in f64. `drift` is what it passes on, before its own rounding."""
        wide, dtype = np.asarray(result), dtype or operands[0].dtype
        require(np.isfinite(wide).all())
        if is_float(dtype):
            require(peak(wide) < LARGEST_FLOAT)
            is_exact = not drift and (wide * 64 % 1 == 0).all() and (wide.astype(dtype) == wide).all()
            drift += 0 if is_exact else RELATIVE_ERROR[dtype] * peak(wide) / 2
            require(drift < 100 * RELATIVE_ERROR[dtype] * (peak(wide) + 1))
        elif dtype != BOOL:
            low, high = bounds(dtype)
            require(((wide >= max(low, -(2**53))) & (wide <= min(high, 2**53))).all())
        return self._add(operator, operands, wide.astype(dtype), drift if is_float(dtype) else 0, attributes)

    def _add(
        self, operator: str, operands: list[Value], array: Array, drift: float, attributes: dict[str, Any]
    ) -> Value:
        require(array.size <= MOST_ELEMENTS and array.ndim <= 6)
        names = [it.name for it in operands]
        if "axes" in attributes:
            name = self.case.with_axes(operator, names[0], **attributes)
        else:
            name = self.case.node(operator, *names, **attributes)
        self._used.update(names)
        value = Value(name, array, drift)
        self.values.append(value)
        self._computed.append(value)
        return value

    def finish(self) -> None:
        """What nothing uses is an output, and so is some of the rest."""
        if not self._computed:
            self.move("Identity", self.values[-1:], self.values[-1].array)
        for value in self._computed:
            if value.name not in self._used or self.case.chance(0.1):
                if value.drift:
                    self.case.close(value.name, magnitude=value.drift / RELATIVE_ERROR[value.dtype])
                else:
                    self.case.close(value.name)


def _broadcast(a: Shape, b: Shape) -> bool:
    return all(1 in pair or pair[0] == pair[1] for pair in zip(a[::-1], b[::-1], strict=False))
