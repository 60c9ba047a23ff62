"""Fourier transforms and their windows."""

import numpy as np

from ..case import Case
from ..draw import i64, peak
from ..dtypes import F32, F64, I32, I64, code
from ..registry import operators


@operators("DFT", turns=2)
def fourier_transform(case: Case) -> None:
    sizes = [case.pick(1, 2, 3, 4, 5, 8, 12, 16) for _ in range(case.between(1, 2))]
    attributes = case.some(inverse=(0, 1), onesided=(0, 1))
    if attributes.get("inverse"):
        attributes.pop("onesided", None)
    parts = 1 if attributes.get("onesided") else case.between(1, 2)
    x = case.plain(case.dtype("T1"), (case.between(1, 2), *sizes, parts))
    chosen = case.between(1, len(sizes))
    axis = case.maybe(case.pick(chosen, chosen - x.ndim))
    length = case.maybe(np.array(case.between(1, 18), case.pick(I32, I64)), 0.4)
    if case.opset >= 20:
        y = case.node("DFT", x, length, None if axis is None else i64(axis), **attributes)
    else:
        y = case.node("DFT", x, length, axis=axis, **attributes)
    case.close(y, magnitude=peak(x) * 18)


@operators("STFT")
def short_time_fourier_transform(case: Case) -> None:
    frame, attributes = case.pick(4, 5, 8, 12, 20), case.some(onesided=(0, 1))
    parts = 1 if attributes.get("onesided", 1) else case.between(1, 2)
    x = case.plain(case.dtype("T1"), (case.between(1, 2), frame + case.between(0, 30), parts))
    index_type, window = case.pick(I32, I64), case.maybe(case.uniform(x.dtype, (frame,), 0, 1))
    length = np.array(frame, index_type) if window is None or case.chance() else None
    y = case.node("STFT", x, np.array(case.between(1, 6), index_type), window, length, **attributes)
    case.close(y, magnitude=peak(x) * frame)


@operators("BlackmanWindow HammingWindow HannWindow")
def window(case: Case) -> None:
    attributes = case.some(periodic=(0, 1), output_datatype=(code(F32), code(F64)))
    size = np.array(case.size() + 1, case.pick(I32, I64))
    # The standard defines them in f32, with a cast at the end.
    case.close(case.node(case.subject, size, **attributes), magnitude=1, precision=F32)
