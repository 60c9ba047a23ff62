"""Attention and rotary embeddings, standard and fused."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..case import Case
from ..draw import f32
from ..dtypes import BOOL, F32, I8, I32, I64, U8, Array, DType, Shape
from ..registry import microsoft, operators

# Scores and values are of unit size, and an error in a score is magnified by its exponential.
MAGNITUDE = 5


@dataclass
class Sizes:
    batch: int
    heads: int
    queries: int
    keys: int
    past: int
    width: int

    @classmethod
    def draw(cls, case: Case, self_attention: bool = False) -> "Sizes":
        queries, keys = (case.usually(case.between(1, 5), 17, 33) for _ in range(2))
        past = case.pick(0, 0, 1, 3, 9)
        batch, heads, width = case.between(1, 3), case.between(1, 3), case.pick(2, 4, 8, 16)
        return cls(batch, heads, queries, queries if self_attention else keys, past, width)

    @property
    def total(self) -> int:
        return self.past + self.keys


def visible(case: Case, shape: Shape) -> Array:
    """A mask that always shows the first key, which a causal mask also does."""
    mask = case.flags(shape, 0.7)
    mask[..., 0] = True
    return mask


def score_bias(case: Case, dtype: DType, sizes: Sizes) -> Array | None:
    shape = (case.pick(1, sizes.batch), case.pick(1, sizes.heads), sizes.queries, sizes.total)
    return case.maybe(case.normal(dtype, shape), 0.3)


def rotations(case: Case, dtype: DType, shape: Shape) -> tuple[Array, Array]:
    angles = case.uniform(F32, shape, -3, 3)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


@operators("Attention", turns=5)
def attention(case: Case) -> None:
    dtype, sizes = case.f32_or_f16(), Sizes.draw(case)
    batch, shared_heads, heads = sizes.batch, sizes.heads, sizes.heads * case.pick(1, 1, 2)
    value_width = case.usually(sizes.width, 3)
    attributes = case.some(is_causal=(0, 1), scale=(0.1, 0.5), softcap=(0.0, 0.0, 2.0))
    shapes = [
        (heads, sizes.queries, sizes.width),
        *((shared_heads, sizes.keys, it) for it in (sizes.width, value_width)),
    ]
    if case.chance():
        operands: list[Array | None] = [case.normal(dtype, (batch, *shape)) for shape in shapes]
    else:
        operands = [case.normal(dtype, (batch, length, count * width)) for count, length, width in shapes]
        attributes |= {"q_num_heads": heads, "kv_num_heads": shared_heads}

    shape = (
        *case.pick((), (1, 1), (batch, 1), (batch, heads), (1, heads), (heads,)),
        sizes.queries,
        sizes.total,
    )
    shown = visible(case, shape)
    additive = np.where(shown, case.normal(dtype, shape), dtype.type(case.pick(-np.inf, -1e4)))
    whole = case.integers(case.pick(I32, I64, U8), shape, 0, 1)
    operands.append(case.pick(None, None, shown.astype(BOOL), additive, case.usually(additive, whole)))
    if sizes.past:
        operands += [
            case.normal(dtype, (batch, shared_heads, sizes.past, it)) for it in (sizes.width, value_width)
        ]
    elif case.opset >= 24 and sizes.keys >= sizes.queries and case.chance(0.3):
        operands += [None, None, case.integers(I64, (batch,), sizes.queries, sizes.keys)]
    case.ort_may_depart = bool(attributes.get("is_causal") and sizes.past and sizes.queries == 1)
    shows_scores = not case.ort_may_depart and case.chance(0.15)
    if shows_scores:
        attributes |= case.some(qk_matmul_output_mode=(0, 1, 2, 3))
        case.ort_may_depart = attributes.get("qk_matmul_output_mode") == 2
    wanted = [True, sizes.past > 0, sizes.past > 0, shows_scores]
    case.close(*case.nodes("Attention", wanted, *operands, **attributes), magnitude=MAGNITUDE)


def padding_mask(case: Case, sizes: Sizes) -> Array | None:
    """In any of the forms that the fused operators take."""
    lengths = case.integers(I32, (sizes.batch,), 1, sizes.total)
    by_key = visible(case, (sizes.batch, sizes.total)).astype(I32)
    by_pair = visible(case, (sizes.batch, sizes.queries, sizes.total)).astype(I32)
    return case.pick(None, None, lengths, by_key, by_key, by_pair)


def fused_attributes(case: Case, sizes: Sizes) -> dict[str, Any]:
    attributes = case.some(scale=(0.1, 0.5), mask_filter_value=(-1e4, -1e9), unidirectional=(0, 1))
    return {"num_heads": sizes.heads, **attributes}


@microsoft("Attention", turns=3)
def packed_attention(case: Case) -> None:
    dtype, sizes = case.f32_or_f16(), Sizes.draw(case, self_attention=True)
    attributes, depth = fused_attributes(case, sizes), case.pick(4, 9, 32)
    widths = [sizes.heads * sizes.width] * 3
    if not sizes.past and case.chance(0.3):
        widths[2] = sizes.heads * case.pick(3, sizes.width)
        attributes["qkv_hidden_sizes"] = widths
    operands = (
        case.normal(dtype, (sizes.batch, sizes.queries, depth)),
        case.normal(dtype, (depth, sum(widths)), depth**-0.5),
        case.normal(dtype, (sum(widths),), 0.3),
        padding_mask(case, sizes),
        case.normal(dtype, (2, sizes.batch, sizes.heads, sizes.past, sizes.width)) if sizes.past else None,
        None if sizes.past else score_bias(case, dtype, sizes),
    )
    case.close(
        *case.nodes(case.subject, [True, sizes.past > 0], *operands, **attributes), magnitude=MAGNITUDE
    )


@microsoft("QAttention", turns=2)
def quantized_attention(case: Case) -> None:
    sizes, depth, dtype = Sizes.draw(case, self_attention=True), case.pick(4, 9, 32), case.pick(U8, I8)
    columns = 3 * sizes.heads * sizes.width
    # Signed weights have 7 bits, as ONNX Runtime saturates on more and there is no third opinion.
    low, high, zero = (0, 255, 125) if dtype == U8 else (-64, 63, 0)
    scales_shape = case.pick((), (columns,))
    operands = (
        case.integers(U8, (sizes.batch, sizes.queries, depth), 0, 255),
        case.integers(dtype, (depth, columns), low, high),
        case.normal(F32, (columns,), 0.3),
        f32(0.01),
        case.uniform(F32, scales_shape, 0.007 / depth**0.5, 0.015 / depth**0.5),
        padding_mask(case, sizes),
        case.maybe(case.integers(U8, (), 100, 150), 0.8),
        case.maybe(np.full(scales_shape, zero, dtype), 1 if zero else 0.5),
        case.normal(F32, (2, sizes.batch, sizes.heads, sizes.past, sizes.width)) if sizes.past else None,
    )
    outputs = case.nodes(case.subject, [True, sizes.past > 0], *operands, **fused_attributes(case, sizes))
    case.close(*outputs, magnitude=MAGNITUDE)


@microsoft("MultiHeadAttention", turns=3)
def multi_head_attention(case: Case) -> None:
    dtype, sizes = case.f32_or_f16(), Sizes.draw(case, self_attention=case.chance(0.7))
    attributes = fused_attributes(case, sizes)
    if sizes.queries != sizes.keys:
        attributes.pop("unidirectional", None)
    widths = [sizes.width, sizes.width, sizes.width if sizes.past else case.usually(sizes.width, 3)]
    lengths = (sizes.queries, sizes.keys, sizes.keys)
    inputs = [
        case.normal(dtype, (sizes.batch, length, sizes.heads * width))
        for length, width in zip(lengths, widths, strict=True)
    ]
    bias = case.maybe(case.normal(dtype, (sizes.heads * sum(widths),), 0.3))
    if not sizes.past and case.chance(0.15):
        # Keys and values that are already split into heads, as in cross attention with a cache.
        inputs[1:] = [case.normal(dtype, (sizes.batch, sizes.heads, sizes.keys, it)) for it in widths[1:]]
        bias = None
    pasts = [
        case.normal(dtype, (sizes.batch, sizes.heads, sizes.past, it)) for it in widths[1:] if sizes.past
    ]
    operands = (*inputs, bias, padding_mask(case, sizes), score_bias(case, dtype, sizes), *pasts)
    outputs = case.nodes(case.subject, [True, bool(pasts), bool(pasts)], *operands, **attributes)
    case.close(*outputs, magnitude=MAGNITUDE)


@microsoft("GroupQueryAttention", turns=3)
def group_query_attention(case: Case) -> None:
    dtype, sizes = case.f32_or_f16(), Sizes.draw(case, self_attention=True)
    if sizes.past and case.chance():
        sizes.queries = sizes.keys = 1
    if sizes.past and sizes.queries > 1:
        sizes.batch = 1  # ONNX Runtime continues a prompt only for one sequence.
    batch, width, shared_heads = sizes.batch, case.pick(16, 32), sizes.heads
    sizes.heads *= case.pick(1, 2)
    attributes = case.some(scale=(0.1, 0.25), softcap=(0.0, 0.0, 2.0), local_window_size=(-1, -1, 2, 4))
    if case.chance(0.1):
        attributes["smooth_softmax"] = 1
    parts = [
        case.normal(dtype, (batch, sizes.queries, it * width))
        for it in (sizes.heads, shared_heads, shared_heads)
    ]
    operands: list[Array | None] = [*parts] if case.chance(0.7) else [np.concatenate(parts, -1), None, None]
    has_cache = sizes.past or case.chance()
    # A cache may have room to spare, and in a step of one token each text may have its own length.
    capacity = sizes.past + (case.pick(0, 0, 3) if sizes.past else 0)
    operands += [
        case.normal(dtype, (batch, shared_heads, capacity, width)) if has_cache else None for _ in range(2)
    ]
    last = np.full(batch, sizes.total - 1, I32)
    if sizes.past and sizes.queries == 1 and case.chance():
        last[1:] = case.integers(I32, (batch - 1,), 0, sizes.past)
    operands += [last, np.full(case.pick((), (1,)), sizes.total, I32)]
    if case.chance():
        attributes |= {"do_rotary": 1, **case.some(rotary_interleaved=(0, 1))}
        operands += rotations(case, dtype, (sizes.total + 2, case.pick(8, width // 2)))
    else:
        operands += [None, None]
    operands += [None, score_bias(case, dtype, sizes), case.maybe(case.normal(dtype, (sizes.heads,)), 0.1)]
    outputs = case.nodes(
        case.subject, [True] * 3, *operands, num_heads=sizes.heads, kv_num_heads=shared_heads, **attributes
    )
    case.close(*outputs, magnitude=MAGNITUDE)


@operators("RotaryEmbedding", turns=2)
@microsoft("RotaryEmbedding", turns=2)
def rotary_embedding(case: Case) -> None:
    dtype, sizes = case.f32_or_f16(), Sizes.draw(case)
    batch, length, width, is_standard = sizes.batch, sizes.queries, sizes.width, case.subject == case.operator
    attributes = case.some(interleaved=(0, 1), rotary_embedding_dim=(0, 2, width))
    is_split = case.chance()
    x = case.normal(
        dtype, (batch, sizes.heads, length, width) if is_split else (batch, length, sizes.heads * width)
    )
    if attributes.get("rotary_embedding_dim") or (is_standard and not is_split) or case.chance():
        attributes["num_heads"] = sizes.heads
    pairs = (attributes.get("rotary_embedding_dim") or width) // 2
    tables, places = (
        rotations(case, dtype, (length + 5, pairs)),
        case.integers(I64, (batch, length), 0, length + 4),
    )
    if not is_standard:
        operands = [x, case.usually(places, case.integers(I64, (1,), 0, 5)), *tables]
    elif case.chance():
        operands = [x, *tables, places]
    else:
        operands = [x, *rotations(case, dtype, (batch, length, pairs))]
    case.close(case.node(case.subject, *operands, **attributes), magnitude=3)
