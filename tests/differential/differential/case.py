"""A model with its inputs, and what may be asked of its outputs."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from onnx import defs

from .builder import Builder
from .compare import Tolerance
from .dtypes import F16, F32, Array, DType, is_implemented, runnable

OLDEST_OPSET, NEWEST_OPSET = 7, 28


class Case(Builder):
    """What a generator fills in. Its subject is an operator or a family of graphs."""

    def __init__(self, seed: str, subject: str) -> None:
        super().__init__(seed)
        self.subject = subject
        self.outputs: dict[str, Tolerance] = {}
        # The outputs by a few lines of NumPy, where ONNX's own evaluator lacks the operator or is wrong.
        self.standard: Callable[[], Sequence[Array]] | None = None
        # Both engines use the same 8-bit instructions, and can saturate alike.
        self.agreement_suffices = True
        # Narrows a known departure of ONNX Runtime to the cases that can show it.
        self.ort_may_depart = True
        changes = _changes().get(subject)
        if changes:
            self.opset = self.pick(*changes)
        else:
            self.opset = self.pick(13, 14, 17, 17, 18, 20, 21, 23)

    @property
    def operator(self) -> str:
        """The subject without its domain."""
        return self.subject.rpartition(".")[2]

    def dtype(self, parameter: str = "T") -> DType:
        """One that the subject takes for this type parameter of its schema."""
        options = runnable(self.subject, self.opset, parameter)
        return F32 if F32 in options and self.chance(0.35) else self.pick(*options)

    def f32_or_f16(self) -> DType:
        return self.usually(F32, F16)

    def some(self, **options: Sequence[Any]) -> dict[str, Any]:
        """Gives each attribute one of its options or leaves it out, as it must if this opset lacks it."""
        is_standard = self.subject in _changes()
        known = defs.get_schema(self.subject, self.opset).attributes if is_standard else options
        return {
            key: self.pick(*values) for key, values in options.items() if key in known and self.chance(0.6)
        }

    def old_axis(self, rank: int) -> int:
        """An axis for an operator that takes negative ones from opset 11 on."""
        return self.axis(rank, negative=self.opset >= 11)

    def exact(self, *names: str) -> None:
        """Makes outputs of values that are moved or chosen, or rounded in a way that the standard fixes."""
        self._expect(names, Tolerance(exact=True))

    def close(self, *names: str, magnitude: float | Array = 0, precision: DType | None = None) -> None:
        """Makes outputs of computed values. See `Tolerance`."""
        self._expect(names, Tolerance(magnitude=magnitude, precision=precision))

    def random(self, *names: str) -> None:
        self._expect(names, Tolerance(random=True))

    def rounded(self, name: str, unrounded: Array) -> None:
        """Makes an output of a quantised value, which may be one step off where `unrounded` is a tie."""
        self._expect([name], Tolerance(exact=True, unrounded=unrounded))

    def _expect(self, names: Sequence[str], tolerance: Tolerance) -> None:
        self.outputs.update((name, tolerance) for name in names if name)


@cache
def _changes() -> dict[str, list[int]]:
    """For each standard operator, the opsets in which it changed, as far as ONNX Runtime followed."""
    changes: dict[str, set[int]] = {}
    for schema in defs.get_all_schemas_with_history():
        if (
            not schema.domain
            and schema.since_version <= NEWEST_OPSET
            and not schema.deprecated
            and is_implemented(schema)
        ):
            changes.setdefault(schema.name, set()).add(max(schema.since_version, OLDEST_OPSET))
    return {operator: sorted(opsets) for operator, opsets in changes.items()}
