"""Matrix products of floats and of wide integers."""

import math
from typing import Any

import numpy as np

from ..case import Case
from ..draw import peak
from ..dtypes import F32, F64, Array, DType, Shape, bounds, is_float
from ..registry import microsoft, operators

# The activations that ONNX Runtime fuses, with their parameters.
ACTIVATIONS: dict[str, list[float]] = {
    "Relu": [],
    "Tanh": [],
    "Sigmoid": [],
    "LeakyRelu": [0.1],
    "HardSigmoid": [0.25, 0.4],
}


def product_magnitude(a: Array, b: Array, terms: int) -> float:
    return peak(a) * peak(b) * math.sqrt(terms)


def product_sizes(case: Case, empty: bool = True) -> tuple[int, int, int]:
    """Rows, terms and columns. If one is long they often all are, to fill whole tiles."""
    if case.chance(0.08):
        return case.pick(1, 6, 13, 37, 70), case.pick(17, 64, 130, 300, 520), case.pick(16, 33, 70, 130)
    return case.size(empty), case.size(empty), case.size(empty)


def product_shapes(case: Case, vectors: bool = True, empty: bool = True) -> tuple[Shape, Shape]:
    rows, terms, columns = product_sizes(case, empty)
    batch = tuple(case.between(1, 3) for _ in range(case.pick(0, 0, 1, 1, 2, 3)))
    a = (*case.narrower(batch), rows, terms)
    b = (*case.pick((), case.narrower(batch)), terms, columns)
    return (case.usually(a, (terms,)), case.usually(b, (terms,))) if vectors else (a, b)


def factor(case: Case, dtype: DType, shape: Shape, terms: int) -> Array:
    return case.summable(
        dtype, shape, 9 if is_float(dtype) else math.isqrt(bounds(dtype)[1] // max(terms, 1))
    )


@operators("MatMul", turns=4)
def matmul(case: Case) -> None:
    dtype, shapes = case.dtype(), product_shapes(case)
    terms = shapes[0][-1]
    a, b = (factor(case, dtype, shape, terms) for shape in shapes)
    case.close(case.node("MatMul", a, b), magnitude=product_magnitude(a, b, terms))


@operators("Gemm", turns=3)
@microsoft("FusedGemm")
def gemm(case: Case) -> None:
    dtype = case.dtype() if case.subject == "Gemm" else F32
    rows, terms, columns = product_sizes(case)
    scales = (1.0, 0.5, -2.0, 0.0) if is_float(dtype) else (1.0, 2.0)
    attributes = case.some(transA=(0, 1), transB=(0, 1), alpha=scales[:3], beta=scales)
    if case.operator == "FusedGemm":
        attributes["activation"] = case.pick(*ACTIVATIONS)
        attributes.update(
            zip(("activation_alpha", "activation_beta"), ACTIVATIONS[attributes["activation"]], strict=False)
        )
    values = case.summable if case.subject == "Gemm" else case.plain
    a = values(dtype, (terms, rows) if attributes.get("transA") else (rows, terms))
    b = values(dtype, (columns, terms) if attributes.get("transB") else (terms, columns))
    c = case.maybe(case.plain(dtype, case.narrower((rows, columns))), 1 if case.opset < 11 else 0.7)
    case.close(
        case.node(case.subject, a, b, c, **attributes),
        magnitude=product_magnitude(a, b, terms) + peak(c) + 0.1,
    )


@microsoft("FusedMatMul", turns=2)
def fused_matmul(case: Case) -> None:
    dtype = case.usually(F32, F64)
    attributes: dict[str, Any] = case.some(transA=(0, 1), transB=(0, 1), alpha=(1.0, 0.125, -2.0))
    shapes = product_shapes(case, vectors=not attributes.get("transA") and not attributes.get("transB"))
    a, b = (case.summable(dtype, shape) for shape in shapes)
    magnitude = product_magnitude(a, b, a.shape[-1])
    if a.ndim == b.ndim > 2:
        attributes |= case.some(transBatchA=(0, 1), transBatchB=(0, 1))

    def stored(x: Array, side: str) -> Array:
        x = x.swapaxes(-1, -2) if attributes.get(f"trans{side}") else x
        return np.moveaxis(x, -2, 0) if attributes.get(f"transBatch{side}") else x

    case.close(case.node(case.subject, stored(a, "A"), stored(b, "B"), **attributes), magnitude=magnitude)


EQUATIONS = (
    "ij,jk->ik", "bij,bjk->bik", "bhqd,bhkd->bhqk", "i,i", "i,j->ij", "ij->ji", "ij->", "ii->i", "ii", "ji",
    "...ij,...jk->...ik", "...ii->...i", "i...->...", "b i, b j -> b i j", "ij,jk", "kj,ji", "ij,jk,kl->il",
    "...i,...i", "aB,Bc", "i,->i",
)  # fmt: skip


def random_equation(case: Case) -> str:
    terms = ["".join(case.shuffled("abcd")[: case.between(1, 3)]) for _ in range(case.between(1, 3))]
    letters = case.shuffled(sorted(set("".join(terms))))
    return ",".join(terms) + case.usually("->" + "".join(letters[: case.between(0, len(letters))]), "")


@operators("Einsum", turns=3)
def einsum(case: Case) -> None:
    dtype, equation = case.dtype(), case.pick(case.pick(*EQUATIONS), random_equation(case))
    sizes = {it: case.usually(case.between(1, 4), 9) for it in sorted(set(equation)) if it.isalpha()}
    batch = tuple(case.between(1, 3) for _ in range(case.between(0, 2)))
    operands = []
    for term in equation.replace(" ", "").replace("...", "*").partition("->")[0].split(","):
        own_batch = tuple(case.usually(size, 1) for size in batch)
        shape = tuple(size for it in term for size in (own_batch if it == "*" else (sizes[it],)))
        operands.append(case.plain(dtype, shape))
    magnitude = math.prod(map(peak, operands)) * math.sqrt(math.prod(sizes.values()))
    case.close(case.node("Einsum", *operands, equation=equation), magnitude=magnitude)
