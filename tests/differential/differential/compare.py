"""Decides whether two tensors are the same result."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from .dtypes import BF16, F16, F32, F64, NAMES, Array, DType, is_float, smallest

# A few steps of the 16-bit types, whose intermediates an engine may keep in f32. The f64 figure is far
# below what f32 arithmetic reaches.
RELATIVE_ERROR = {F16: 4e-3, BF16: 3e-2, F32: 1e-5, F64: 1e-11}
# What a few operations in f32 can add to a quantised value before it is rounded, as a share of its range.
TIE_ERROR = 1e-6


@dataclass(frozen=True)
class Tolerance:
    """Integers must be equal, and floats within their type's relative error, unless this says otherwise."""

    exact: bool = False
    # The size of the terms that were summed, as rounding errors follow those and not the result.
    magnitude: float | Array = 0
    # The narrowest type on the way to the result, if that is not its own.
    precision: DType | None = None
    # A quantised result before rounding. Where that is all but a tie, either neighbour is right.
    unrounded: Array | None = None
    # Only the type and the shape count.
    random: bool = False


def first_difference(
    got: Mapping[str, Array], wanted: Mapping[str, Array], tolerances: Mapping[str, Tolerance]
) -> str | None:
    for name, tolerance in tolerances.items():
        how = difference(got[name], wanted[name], tolerance) if name in got else "missing"
        if how:
            return f"{name}: {how}"
    return None


def difference(got: Array, wanted: Array, tolerance: Tolerance) -> str | None:
    """How `got` is not `wanted`, in one line."""
    if got.dtype != wanted.dtype:
        return f"type {NAMES.get(got.dtype)}, wanted {NAMES.get(wanted.dtype)}"
    if got.shape != wanted.shape:
        return f"shape {list(got.shape)}, wanted {list(wanted.shape)}"
    if tolerance.random:
        return None
    with np.errstate(all="ignore"):
        agrees = _floats_agree(got, wanted, tolerance) if is_float(got.dtype) else np.asarray(got == wanted)
        if tolerance.unrounded is not None:
            agrees = agrees | _is_other_side_of_tie(got, wanted, tolerance.unrounded)
    if agrees.all():
        return None
    places = np.argwhere(~agrees)
    first = tuple(places[0].tolist())
    return (
        f"{got[first]!s}, wanted {wanted[first]!s} at {list(first)}"
        f" ({len(places)} of {got.size} {NAMES[got.dtype]} differ)"
    )


def _floats_agree(got: Array, wanted: Array, tolerance: Tolerance) -> Array:
    dtype = tolerance.precision or got.dtype
    got, wanted = got.astype(F64), wanted.astype(F64)
    same: Array = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    if tolerance.exact:
        return same
    # Below the least normal number, steps no longer shrink with the value.
    allowed = RELATIVE_ERROR[dtype] * (np.abs(wanted) + tolerance.magnitude) + _underflow(dtype)
    return np.asarray(same | (np.isfinite(got) & np.isfinite(wanted) & (np.abs(got - wanted) <= allowed)))


def _underflow(dtype: DType) -> float:
    """Engines may flush what is smaller than this to zero. f16 is computed in f32, which holds it all."""
    return smallest(F16) * RELATIVE_ERROR[F16] if dtype == F16 else smallest(dtype)


def _is_other_side_of_tie(got: Array, wanted: Array, unrounded: Array) -> Array:
    is_tie = np.abs(unrounded % 1 - 0.5) <= TIE_ERROR * (np.abs(unrounded) + 256)
    return np.asarray(is_tie & (np.abs(got.astype(F64) - wanted.astype(F64)) == 1))
