"""Branches and loops, whose bodies use values of the graphs around them."""

from dataclasses import dataclass

import numpy as np
from onnx import helper

from ..case import Case
from ..draw import i64
from ..dtypes import BOOL, F32, F64, I32, I64, DType, Shape, code
from ..registry import family, operators

# No body multiplies what it carries by more than 1, or adds more than a few small values to it.
MAGNITUDE = 50


@dataclass
class Surroundings:
    """Values that a body may capture: an input, a constant and one that is computed."""

    case: Case
    dtype: DType
    shape: Shape
    values: list[str]

    @classmethod
    def draw(cls, case: Case) -> "Surroundings":
        dtype, shape = case.pick(F32, F32, F32, F64, I32, I64), case.shape(0, 3, empty=False)
        given = case.input(case.plain(dtype, shape))
        return cls(
            case, dtype, shape, [given, case.constant(case.plain(dtype, shape)), case.node("Neg", given)]
        )

    def any(self) -> str:
        return self.case.pick(*self.values)

    def compute(self, x: str, depth: int) -> str:
        """Something of the same type and shape as `x`, with up to `depth` more levels of bodies."""
        case = self.case
        if depth and case.chance(0.6):
            return self.branch(x, depth - 1, 1)[0] if case.chance() else self.loop(x, depth - 1, 0)[0]
        other = case.pick(
            self.any(), self.any(), case.constant(case.plain(self.dtype, case.narrower(self.shape)))
        )
        if case.chance(0.2):
            return case.node(case.pick("Identity", "Neg", "Abs"), x)
        return case.node(case.pick("Add", "Sub"), *case.shuffled([x, other]))

    def branch(self, x: str, depth: int, count: int) -> list[str]:
        case, bodies = self.case, {}
        condition = case.place(case.flags(case.usually((), (1,))))
        for key in ("then_branch", "else_branch"):
            with case.nested() as body:
                for _ in range(count):
                    case.result(
                        self.compute(case.pick(x, self.any()), depth), self.dtype, case.maybe(self.shape)
                    )
            bodies[key] = body.graph()
        return case.nodes("If", [True] * count, condition, **bodies)

    def loop(self, x: str, depth: int, scans: int) -> list[str]:
        case = self.case
        trips, ends_itself = case.pick(0, 1, 2, 3, 4), case.chance(0.4)
        limit = case.pick(None, i64(trips), i64(2**63 - 1)) if ends_itself else i64(trips)
        goes = np.array(case.usually(True, False)) if ends_itself or case.chance() else None
        with case.nested() as body:
            index, going = case.parameter(I64, []), case.parameter(BOOL, [])
            carried = case.parameter(self.dtype, self.shape)
            more = (
                case.node("Less", index, i64(case.between(0, 3)))
                if ends_itself
                else case.node("Identity", going)
            )
            case.result(more, BOOL, [])
            if case.chance(0.3):
                carried = case.node("Add", carried, case.node("Cast", index, to=code(self.dtype)))
            case.result(self.compute(carried, depth), self.dtype, self.shape)
            for _ in range(scans):
                case.result(self.compute(carried, 0), self.dtype, self.shape)
        return case.nodes("Loop", [True] * (1 + scans), limit, goes, x, body=body.graph())


@operators("If", turns=2)
def branch(case: Case) -> None:
    around = Surroundings.draw(case)
    case.close(*around.branch(around.any(), 0, case.between(1, 2)), magnitude=MAGNITUDE)


@operators("Loop", turns=2)
def loop(case: Case) -> None:
    case.opset = max(case.opset, 9)  # The first in which `Less` takes integers.
    around = Surroundings.draw(case)
    case.close(*around.loop(around.any(), 0, case.between(0, 2)), magnitude=MAGNITUDE)


@operators("Scan", turns=2)
def scan(case: Case) -> None:
    case.opset = max(case.opset, 9)  # Opset 8 has another operator of this name, with a batch axis.
    around, length = Surroundings.draw(case), case.between(1, 4)
    dtype, shape = around.dtype, around.shape
    inputs, outputs = case.between(1, 2), case.between(0, 2)
    with case.nested() as body:
        state = case.parameter(dtype, shape)
        for _ in range(inputs):
            state = case.node("Sub", case.parameter(dtype, shape), state)
        for _ in range(1 + outputs):
            case.result(around.compute(state, 0), dtype, shape)
    attributes = case.some(
        scan_input_axes=[[case.old_axis(len(shape) + 1) for _ in range(inputs)]],
        scan_input_directions=[[case.between(0, 1) for _ in range(inputs)]],
        scan_output_axes=[[case.old_axis(len(shape) + 1) for _ in range(outputs)] or None],
        scan_output_directions=[[case.between(0, 1) for _ in range(outputs)] or None],
    )
    axes = attributes.get("scan_input_axes", [0] * inputs)
    scanned = [np.moveaxis(case.plain(dtype, (length, *shape)), 0, axis) for axis in axes]
    wanted = [True] * (1 + outputs)
    results = case.nodes(
        "Scan", wanted, around.any(), *scanned, body=body.graph(), num_scan_inputs=inputs, **attributes
    )
    case.close(*results, magnitude=MAGNITUDE)


@family(turns=2)
def nested_bodies(case: Case) -> None:
    """Bodies within bodies, and captured values that are needed again afterwards."""
    around = Surroundings.draw(case)
    x = around.any()
    first, *rest = around.branch(x, 2, 2) if case.chance() else around.loop(x, 2, case.between(0, 1))
    case.close(case.node("Add", first, around.any()), *rest, magnitude=MAGNITUDE)
    if case.chance(0.3):
        case.exact(around.values[-1])


@family()
def growing_loop(case: Case) -> None:
    """A loop that carries a tensor or a sequence that grows, as a decoder does."""
    dtype, width, as_sequence = case.pick(F32, I64), case.between(1, 4), case.chance()
    rows = case.place(case.plain(dtype, (4, 1, width)))
    first = case.plain(dtype, (case.between(0, 2), width))
    with case.nested() as body:
        index, going = case.parameter(I64, []), case.parameter(BOOL, [])
        case.result(case.node("Identity", going), BOOL, [])
        row = case.node("Gather", rows, index)
        if as_sequence:
            body.inputs.append(helper.make_tensor_sequence_value_info("so_far", code(dtype), None))
            longer = case.node("SequenceInsert", "so_far", row)
            body.outputs.append(helper.make_tensor_sequence_value_info(longer, code(dtype), None))
        else:
            case.result(
                case.node("Concat", case.parameter(dtype, [None, width]), row, axis=0), dtype, [None, width]
            )
    start = case.node("SequenceConstruct", first) if as_sequence else first
    grown = case.node("Loop", i64(case.between(0, 4)), np.array(True), start, body=body.graph())
    case.exact(case.node("ConcatFromSequence", grown, axis=0) if as_sequence else grown)
