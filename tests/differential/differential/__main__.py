"""The command line."""

import argparse
import itertools
import os
import sys
import time
from pathlib import Path

from . import catalog
from .judge import Verdict
from .replay import replay
from .report import Report
from .workers import outcomes


def subjects(names: str) -> set[str]:
    for name in names.split(","):
        if not catalog.named(name):
            raise argparse.ArgumentTypeError(f"{name!r} is none of: {' '.join(sorted(catalog.GENERATORS))}")
    return {subject for name in names.split(",") for subject in catalog.named(name)}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("differential", description="Tests fanin against ONNX Runtime.")
    add = parser.add_argument
    add("runner", type=Path, help="the program fanin-differential")
    add("--cases", type=int, default=10_000, metavar="N", help="how many to compare (default: %(default)s)")
    add("--seed", type=int, default=0, help="(default: %(default)s)")
    add("--jobs", type=int, default=os.cpu_count() or 1, help="worker processes (default: one for each core)")
    add("--only", type=subjects, metavar="NAME,...", help="operators, families, `operators` or `graphs`")
    add("--samples", type=int, default=3, metavar="N", help="cases to show for each operator and verdict")
    add("--verbose", action="store_true", help="also show why ONNX Runtime did not run cases")
    add("--case", type=int, metavar="N", help="replay this case alone, and print it")
    add("--save", type=Path, metavar="FOLDER", help="with --case: write its model, inputs and results there")
    options = parser.parse_args()
    if not os.access(options.runner, os.X_OK):
        parser.error(f"cannot run {options.runner}: build it with `cargo build -p fanin-differential`")
    if options.save and options.case is None:
        parser.error("--save needs --case")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options


def main() -> int:
    options = parse()
    runner = options.runner.resolve()
    if options.case is not None:
        return replay(runner, options.seed, options.case, options.save).verdict.fails

    # The limit ends a run of an operator that ONNX Runtime never accepts.
    numbers = itertools.islice(catalog.numbers(options.only or catalog.GENERATORS), 10 * options.cases + 100)
    report, start = Report(), time.monotonic()
    for number, outcome in outcomes(runner, options.seed, numbers, options.cases, options.jobs):
        report.add(number, catalog.subject_of(number), outcome)
        if sys.stderr.isatty() and report.compared % 100 == 0:
            print(f"{report.compared} of {options.cases}", end="\r", file=sys.stderr)

    explained = [it for it in Verdict if options.verbose or it != Verdict.NO_REFERENCE]
    print(*report.lines(time.monotonic() - start, options.samples, explained), sep="\n")
    if report.fails:
        print(f"To see a case in full: --seed {options.seed} --case N")
    return report.fails or report.compared < options.cases


if __name__ == "__main__":
    sys.exit(main())
