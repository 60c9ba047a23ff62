"""Element types, and which of them an operator takes."""

from collections import defaultdict
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, defs, helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort_internals

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

# By the names that fanin gives them.
BY_NAME: dict[str, DType] = {
    "f16": np.dtype("float16"),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype("float32"),
    "f64": np.dtype("float64"),
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    "bool": np.dtype("bool"),
}
NAMES = {dtype: name for name, dtype in BY_NAME.items()}
F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, BOOL = BY_NAME.values()

# fanin has no tensors of these, so they are only ever weights, or values inside a model.
I4: DType = np.dtype(ml_dtypes.int4)
U4: DType = np.dtype(ml_dtypes.uint4)


def is_float(dtype: DType) -> bool:
    return dtype in (F16, BF16, F32, F64)


def code(dtype: DType) -> int:
    """Its number in ONNX files."""
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def bounds(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)


def largest(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).max)


def smallest(dtype: DType) -> float:
    """The least positive value of a float type that has its full precision."""
    return float(ml_dtypes.finfo(dtype).tiny)


@cache
def runnable(operator: str, opset: int, parameter: str) -> list[DType]:
    """The types that the schema allows for a type parameter, less those that ONNX Runtime lacks."""
    constraints = defs.get_schema(operator, opset).type_constraints
    allowed = next(it.allowed_type_strs for it in constraints if it.type_param_str == parameter)
    implemented = {
        name
        for kernel in _kernels()[operator]
        if kernel.version_range[0] <= opset <= kernel.version_range[1]
        for name in kernel.type_constraints.get(parameter, [])
    }
    if "tensor(float)" in implemented:
        implemented.add("tensor(float16)")  # It adds casts.
    # Without any kernel, it expands the operator's definition.
    usable = implemented.intersection(allowed) or set(allowed)
    return [dtype for dtype in NAMES if dtype != BF16 and _schema_name(dtype) in usable]


def is_implemented(schema: defs.OpSchema) -> bool:
    """Whether ONNX Runtime has this version of an operator, or can expand its definition."""
    ranges = [kernel.version_range for kernel in _kernels()[schema.name]]
    # A range without an end stands for its first version only.
    has_kernel = any(
        low == schema.since_version or low <= schema.since_version <= high < 1000 for low, high in ranges
    )
    return has_kernel or not ranges or schema.has_function  # type: ignore[attr-defined]


def _schema_name(dtype: DType) -> str:
    return f"tensor({TensorProto.DataType.Name(code(dtype)).lower()})"


@cache
def _kernels() -> dict[str, list[Any]]:
    kernels = defaultdict(list)
    for kernel in ort_internals.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain:
            kernels[kernel.op_name].append(kernel)
    return kernels
