"""Recurrent layers."""

from typing import Any

import numpy as np

from ..case import Case
from ..dtypes import F32, I8, I32, U8, Array
from ..registry import microsoft, operators

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
USUAL_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def wanted_outputs(case: Case, count: int) -> list[bool]:
    return case.shuffled([True, *(case.chance(0.7) for _ in range(count - 1))])


def activations(case: Case, directions: int) -> dict[str, Any]:
    usual = USUAL_ACTIVATIONS[case.subject] * directions
    if case.chance(0.7):
        return {"activations": case.maybe(usual, 0.3)}
    if case.chance():
        return {"activations": [case.pick("Sigmoid", "Tanh", "Relu", "Softsign") for _ in usual]}
    alphas, betas = [0.25] * len(usual), [0.4] * len(usual)
    return {"activations": ["HardSigmoid"] * len(usual), "activation_alpha": alphas, "activation_beta": betas}


@operators("RNN GRU LSTM", turns=3)
def recurrent(case: Case) -> None:
    dtype, is_lstm = case.f32_or_f16(), case.subject == "LSTM"
    steps, batch = case.between(1, 5), case.usually(case.between(1, 3), 7)
    width, hidden = (case.usually(case.between(1, 5), 17, 32) for _ in range(2))
    # ONNX Runtime has only the layout with time first.
    attributes = case.some(
        direction=("forward", "reverse", "bidirectional"), linear_before_reset=(0, 1), layout=[0]
    )
    if case.chance(0.25):
        attributes |= case.some(clip=(0.3, 3.0), input_forget=(0, 1))
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    rows = GATES[case.subject] * hidden

    def state() -> Array | None:
        return case.maybe(case.normal(dtype, (directions, batch, hidden), 0.5))

    operands = [
        case.normal(dtype, (steps, batch, width)),
        case.normal(dtype, (directions, rows, width), 0.5 / width**0.5),
        case.normal(dtype, (directions, rows, hidden), 0.5 / hidden**0.5),
        case.maybe(case.normal(dtype, (directions, 2 * rows), 0.3)),
        case.maybe(case.integers(I32, (batch,), case.pick(1, steps), steps), 0.35),
        state(),
    ]
    if is_lstm:
        operands += [state(), case.maybe(case.normal(dtype, (directions, 3 * hidden), 0.3), 0.2)]
    attributes |= activations(case, directions)
    outputs = case.nodes(
        case.subject, wanted_outputs(case, 2 + is_lstm), *operands, hidden_size=hidden, **attributes
    )
    case.close(*outputs, magnitude=2)


@microsoft("DynamicQuantizeLSTM", turns=2)
def quantized_lstm(case: Case) -> None:
    steps, batch, width, hidden = case.pick(1, 1, 2, 4), case.between(1, 3), case.size(), case.between(1, 6)
    attributes = case.some(direction=("forward", "reverse", "bidirectional"))
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    dtype, scales_shape = case.pick(U8, I8), case.pick((directions,), (directions, 4 * hidden))
    # Signed weights have 7 bits, as ONNX Runtime saturates on more and there is no third opinion.
    low, high, zero = (0, 255, case.between(120, 135)) if dtype == U8 else (-64, 63, 0)
    weights = [case.integers(dtype, (directions, size, 4 * hidden), low, high) for size in (width, hidden)]
    input_scale = case.uniform(F32, scales_shape, 0.002, 0.006) / np.float32(width**0.5)
    # After the first step the state may fall on a tie. One step of it then weighs next to nothing.
    state_scale = case.uniform(F32, scales_shape, 0.002, 0.006) / np.float32(1 if steps == 1 else 100)
    zeros = np.full(scales_shape, zero, dtype)
    operands = (
        case.clear_of_ties((steps, batch, width)),
        *weights,
        case.maybe(case.normal(F32, (directions, 8 * hidden), 0.3)),
        None,
        case.maybe(np.stack([case.clear_of_ties((batch, hidden)) for _ in range(directions)])),
        case.maybe(case.normal(F32, (directions, batch, hidden))),
        None,
        *(input_scale, zeros, state_scale, zeros),
    )
    outputs = case.nodes(case.subject, wanted_outputs(case, 3), *operands, hidden_size=hidden, **attributes)
    case.close(*outputs, magnitude=4)
