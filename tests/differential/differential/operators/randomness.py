"""Operators whose values differ from one engine to the next."""

import numpy as np

from ..case import Case
from ..dtypes import F32, F64, I32, I64, code
from ..registry import operators


@operators("RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def random_tensor(case: Case) -> None:
    attributes = case.some(
        dtype=(code(F32), code(F64)), seed=[7.0], mean=[1.0], scale=[2.0], low=[-1.0], high=[3.0]
    )
    if case.subject.endswith("Like"):
        like = case.plain(
            case.pick(F32, F64, I32) if "dtype" in attributes else case.pick(F32, F64), case.shape()
        )
        case.random(case.node(case.subject, like, **attributes))
    else:
        case.random(case.node(case.subject, shape=list(case.shape(1)), **attributes))


@operators("Multinomial")
def multinomial(case: Case) -> None:
    logits = case.plain(case.dtype("T1"), case.shape(2, 2, empty=False))
    attributes = case.some(dtype=(code(I32), code(I64)), sample_size=(1, 5), seed=[7.0])
    case.random(case.node("Multinomial", logits, **attributes))


@operators("Dropout")
def dropout(case: Case) -> None:
    x = case.wild(case.dtype(), case.shape())
    if case.opset < 12:
        # These versions do not say what the mask holds outside training.
        case.exact(case.node("Dropout", x, **case.some(ratio=(0.0, 0.3))))
        return
    ratio, trains = case.pick(None, 0.0, 0.3), case.pick(None, False, False, True)
    operands = (None if ratio is None else np.array(ratio, F32), None if trains is None else np.array(trains))
    outputs = case.nodes("Dropout", [True, case.chance()], x, *operands, **case.some(seed=[7]))
    (case.random if trains and ratio != 0 else case.exact)(*outputs)
