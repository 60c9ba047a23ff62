"""The third opinion, for when the two engines disagree."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from .case import Case
from .dtypes import Array

# Where ONNX Runtime is known to depart from the standard. ONNX's evaluator has faults of its own, so its
# word excuses a difference only for these subjects, most of which bring a formula of their own. Read the
# standard before adding to them.
DEPARTURES = {
    # `session.x64quantprecision` is no cure: it is a step of the optimiser, and only for constant weights.
    "u8 × i8 saturates on processors without VNNI": (
        "ConvInteger MatMulInteger QLinearConv QLinearMatMul QGemm MatMulIntegerToFloat "
        "DynamicQuantizeMatMul dynamic_quantization"
    ),
    "whether NaN wins depends on its place": "MaxPool GlobalMaxPool ReduceMax ReduceMin ScatterElements ScatterND",
    "the maximum of minus infinity is finite": "MaxPool",
    "`auto_pad` ignores dilations": "MaxPool AveragePool LpPool",
    "`count_include_pad` counts what `ceil_mode` adds beyond the padding": "QLinearAveragePool",
    "i64 goes through f64": "Pow ReduceL1 ReduceL2 ReduceMean ReduceProd ReduceSum ReduceSumSquare",
    "f64 goes through f32": "DFT STFT Shrink",
    "in opset 11, f16 has the default bounds of f32": "Clip",
    "the mean of a row with an infinity is NaN": "LayerNormalization",
    "it overflows, or loses NaN": "LogSoftmax ReduceLogSumExp",
    "`is_causal` is ignored for one query with a past": "Attention",
    "the score of a key that is padding is finite": "Attention",
    "negative axes escape `keep_aspect_ratio_policy`, and a size that stays is not resampled": "Resize",
    "`keepdims` drops the axis although a size above 1 is given": "SplitToSequence",
    "going backwards, the greatest `end` means the beginning": "Slice",
}


def third_opinion(case: Case, model: onnx.ModelProto) -> dict[str, Array] | None:
    """The outputs by the case's own formula, or else by ONNX's evaluator if that can run the model."""
    results: Iterable[Any]
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        if case.standard:
            results = case.standard()
        else:
            try:
                results = ReferenceEvaluator(model).run(None, case.feeds)
            except Exception:  # noqa: BLE001 - it raises whatever NumPy does.
                return None
    return {name: np.asarray(result) for name, result in zip(case.outputs, results, strict=False)}


def may_overrule_ort(case: Case) -> bool:
    return case.ort_may_depart and any(case.operator in subjects.split() for subjects in DEPARTURES.values())
