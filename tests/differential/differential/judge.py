"""Runs one case on both engines, and gives the verdict."""

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import onnx

from .builder import declare
from .case import Case
from .compare import first_difference
from .dtypes import Array
from .engines import Failure, Runner, run_on_ort
from .standard import may_overrule_ort, third_opinion


class Verdict(enum.Enum):
    WRONG = "wrong"
    BADLY_REFUSED = "badly refused"
    REFUSED = "refused"
    ORT_DIFFERS = "ONNX Runtime differs from the standard"
    NO_REFERENCE = "without a reference"
    RIGHT = "right"

    @property
    def fails(self) -> bool:
        return self in (Verdict.WRONG, Verdict.BADLY_REFUSED)


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    detail: str = ""


@dataclass
class Trial:
    """A case, and the outputs of each engine that gave any."""

    case: Case
    model: onnx.ModelProto = field(init=False)
    results: dict[str, dict[str, Array]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.model = self.case.model(list(self.case.outputs))

    def judge(self, runner: Runner, meanwhile: Callable[[Outcome], None] = lambda _: None) -> Outcome:
        """`meanwhile` is told the outcome that stands if the third opinion never comes."""
        case = self.case
        try:
            wanted = self.results["ONNX Runtime"] = run_on_ort(self.model, case.feeds)
        except Exception as error:  # noqa: BLE001 - its errors share no other base class.
            return Outcome(Verdict.NO_REFERENCE, _gist(str(error)))
        self._declare_outputs(wanted)

        got = runner.run(self.model, case.feeds)
        if isinstance(got, Failure):
            return Outcome(self._verdict_on(got), got.message)
        self.results["fanin"] = got

        from_ort = first_difference(got, wanted, case.outputs)
        if not from_ort and case.agreement_suffices:
            return Outcome(Verdict.RIGHT)
        outcome = Outcome(Verdict.WRONG, from_ort) if from_ort else Outcome(Verdict.RIGHT)
        meanwhile(outcome)
        standard = third_opinion(case, self.model)
        if standard is None:
            return outcome
        self.results["the standard"] = standard
        return self._weigh(from_ort, got, wanted, standard)

    def _weigh(
        self, from_ort: str | None, got: dict[str, Array], ort: dict[str, Array], standard: dict[str, Array]
    ) -> Outcome:
        from_standard = first_difference(got, standard, self.case.outputs)
        if not from_ort:
            both = f"{from_standard}, and ONNX Runtime is wrong too"
            return Outcome(Verdict.WRONG, both) if from_standard else Outcome(Verdict.RIGHT)
        if from_standard:
            is_disputed = first_difference(ort, standard, self.case.outputs)
            return Outcome(
                Verdict.WRONG, from_ort + ("; the third opinion is neither" if is_disputed else "")
            )
        if may_overrule_ort(self.case):
            return Outcome(Verdict.ORT_DIFFERS, first_difference(ort, got, self.case.outputs) or from_ort)
        return Outcome(Verdict.WRONG, f"{from_ort}; the third opinion is fanin's")

    def _declare_outputs(self, results: dict[str, Array]) -> None:
        for output in self.model.graph.output:
            array = results[output.name]
            dims = self.case.maybe(self.case.dims(output.name, array.shape))
            output.CopyFrom(declare(output.name, array.dtype, dims))

    def _verdict_on(self, failure: Failure) -> Verdict:
        if failure.is_fatal:
            return Verdict.WRONG
        names_operator = not self.case.operators.isdisjoint(re.findall(r"\w+", failure.message))
        return (
            Verdict.REFUSED if names_operator and "--device ort" in failure.message else Verdict.BADLY_REFUSED
        )


def _gist(message: str) -> str:
    """ONNX Runtime's message without the codes and the place in its source that come first."""
    return re.sub(r"^.*(Status Message: |\d+ : \w+ : )|/\S+:\d+ ", "", " ".join(message.split()))[-300:]
