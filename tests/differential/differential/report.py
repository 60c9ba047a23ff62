"""Sums up a run."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from .judge import Outcome, Verdict

# With this many tries, an operator that was never right is broken or missing, and not unlucky.
ENOUGH_TRIES = 40
LINE_WIDTH = 230


class Report:
    def __init__(self) -> None:
        self._counts: dict[str, Counter[Verdict]] = defaultdict(Counter)
        # For each verdict and subject, the first case of each kind of detail.
        self._samples: dict[tuple[Verdict, str], dict[str, tuple[int, str]]] = defaultdict(dict)
        self.totals: Counter[Verdict] = Counter()

    def add(self, number: int, subject: str, outcome: Outcome) -> None:
        self._counts[subject][outcome.verdict] += 1
        self.totals[outcome.verdict] += 1
        if outcome.detail:
            samples, sample = (
                self._samples[outcome.verdict, subject],
                (number, " ".join(outcome.detail.split())),
            )
            kind = re.sub(r"\[.*?\]|(?<![fiu\d])-?\d[\d.e+-]*", "", sample[1])
            samples[kind] = min(samples.get(kind, sample), sample)

    @property
    def compared(self) -> int:
        return self.totals.total() - self.totals[Verdict.NO_REFERENCE]

    @property
    def never_right(self) -> list[str]:
        tried = (it for it, counts in self._counts.items() if counts.total() >= ENOUGH_TRIES)
        return sorted(it for it in tried if not self._counts[it][Verdict.RIGHT])

    @property
    def fails(self) -> bool:
        return any(verdict.fails for verdict in self.totals) or bool(self.never_right)

    def lines(self, seconds: float, samples: int, explained: Collection[Verdict]) -> Iterator[str]:
        """The worst comes last, where a terminal shows it. Only `explained` verdicts get sample cases."""
        for verdict in reversed(Verdict):
            if verdict != Verdict.RIGHT and self.totals[verdict]:
                yield f"== {verdict.value}"
                yield from self._section(verdict, samples) if verdict in explained else [self._brief(verdict)]
                yield ""
        if self.never_right:
            yield f"never right: {', '.join(self.never_right)}"
        counts = (f"{self.totals[it]} {it.value}" for it in reversed(Verdict) if it != Verdict.NO_REFERENCE)
        yield f"{self.compared} cases in {seconds:.0f} s: {', '.join(counts)}"
        share = self.compared / max(self.totals.total(), 1)
        yield f"ONNX Runtime ran {share:.1%} of the {self.totals.total()} that were generated"

    def _subjects(self, verdict: Verdict) -> list[tuple[str, str]]:
        return [
            (subject, f"{subject} {counts[verdict]}/{counts.total()}")
            for subject, counts in sorted(self._counts.items())
            if counts[verdict]
        ]

    def _brief(self, verdict: Verdict) -> str:
        return ", ".join(heading for _, heading in self._subjects(verdict))

    def _section(self, verdict: Verdict, samples: int) -> Iterator[str]:
        for subject, heading in self._subjects(verdict):
            yield heading
            for number, detail in sorted(self._samples[verdict, subject].values())[:samples]:
                yield f"  {number:>7}  {detail}"[:LINE_WIDTH]
