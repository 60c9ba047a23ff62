"""Sequences of tensors. fanin's ports take none, so each is built and read inside the model."""

from dataclasses import dataclass, replace

import numpy as np

from ..builder import Operand
from ..case import Case
from ..draw import i64
from ..dtypes import F32, F64, I32, I64, DType, Shape, code, runnable
from ..registry import family, operators
from .layout import resized


@dataclass
class Sequence:
    """Its tensors have the same shape."""

    case: Case
    name: str
    length: int
    dtype: DType
    shape: Shape

    @classmethod
    def construct(cls, case: Case, dtype: DType) -> "Sequence":
        shape, length = case.shape(1, 3), case.between(1, 4)
        name = case.node("SequenceConstruct", *(case.wild(dtype, shape) for _ in range(length)))
        return cls(case, name, length, dtype, shape)

    def position(self, last: int) -> Operand:
        return np.array(self.case.between(-self.length, last), self.case.pick(I32, I64))

    def insert(self) -> None:
        case = self.case
        tensor, position = case.wild(self.dtype, self.shape), case.maybe(self.position(self.length))
        self.name, self.length = case.node("SequenceInsert", self.name, tensor, position), self.length + 1

    def erase(self) -> None:
        if self.length:
            position = self.case.maybe(self.position(self.length - 1))
            self.name, self.length = self.case.node("SequenceErase", self.name, position), self.length - 1

    def read_one(self) -> None:
        if self.length:
            self.case.exact(self.case.node("SequenceAt", self.name, self.position(self.length - 1)))

    def read_all(self) -> None:
        case = self.case
        case.exact(case.node("SequenceLength", self.name))
        if self.length:
            new_axis = case.pick(None, 0, 1)
            axis = case.axis(len(self.shape) + (new_axis or 0))
            case.exact(case.node("ConcatFromSequence", self.name, axis=axis, new_axis=new_axis))


def element_type(case: Case) -> DType:
    return case.usually(case.pick(F32, I64), *runnable("SequenceConstruct", 11, "T"))


@operators("SequenceConstruct SequenceAt SequenceLength SequenceInsert SequenceErase ConcatFromSequence")
def sequence_operator(case: Case) -> None:
    sequence = Sequence.construct(case, element_type(case))
    if case.subject == "SequenceInsert":
        sequence.insert()
    if case.subject == "SequenceErase":
        sequence.erase()
    (sequence.read_one if case.subject == "SequenceAt" else sequence.read_all)()


@operators("SequenceEmpty")
def empty_sequence(case: Case) -> None:
    dtype = element_type(case)
    name = case.node("SequenceEmpty", dtype=None if dtype == F32 and case.chance() else code(dtype))
    sequence = Sequence(case, name, 0, dtype, case.shape(1, 3))
    for _ in range(case.between(0, 2)):
        sequence.insert()
    sequence.read_all()


@operators("SplitToSequence")
def split_to_sequence(case: Case) -> None:
    shape = case.shape(1, 3, empty=False)
    attributes = case.some(axis=[case.axis(len(shape))], keepdims=(0, 1))
    sizes = [case.between(0, 3), *(case.between(1, 3) for _ in range(case.between(1, 2)))]
    x = case.wild(case.dtype(), resized(shape, attributes.get("axis", 0), sum(sizes)))
    split = case.pick(None, np.array(case.between(1, 3), case.pick(I32, I64)), i64(sizes))
    parts = case.node("SplitToSequence", x, split, **attributes)
    case.exact(
        case.node("SequenceLength", parts), *(case.node("SequenceAt", parts, i64(it)) for it in (0, -1))
    )


@operators("SequenceMap")
def sequence_map(case: Case) -> None:
    sequence = Sequence.construct(case, case.pick(F32, F64))
    extra = case.pick(None, sequence.name, case.plain(sequence.dtype, sequence.shape[-1:]))
    with case.nested() as body:
        element = case.parameter(sequence.dtype, None)
        other = case.plain(sequence.dtype, ()) if extra is None else case.parameter(sequence.dtype, None)
        case.result(case.node("Add", element, other), sequence.dtype)
    sequence.name = case.node("SequenceMap", sequence.name, extra, body=body.graph())
    sequence.read_all()


@family()
def sequence_edits(case: Case) -> None:
    """Earlier states of a sequence stay in use, so no edit may be made in place."""
    sequence = Sequence.construct(case, element_type(case))
    states = []
    for _ in range(case.between(2, 5)):
        states.append(replace(sequence))
        case.pick(sequence.insert, sequence.erase, sequence.read_one)()
    case.pick(*states).read_all()
    sequence.read_all()
