"""Numbers the cases. A seed and a number make a case, whatever else the run holds."""

import importlib
import itertools
import pkgutil
import random
from collections.abc import Collection, Iterator

import numpy as np

from . import graphs, operators
from .case import Case
from .registry import FAMILIES, OPERATORS, TURNS

for package in (operators, graphs):
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")

GENERATORS = OPERATORS | FAMILIES


def _round() -> list[str]:
    """The subjects in the order of their turns, of which graphs get a third."""
    single = [subject for subject in sorted(OPERATORS) for _ in range(TURNS[subject])]
    families = [subject for subject in sorted(FAMILIES) for _ in range(TURNS[subject])]
    turns = single + families * round(len(single) / 2 / max(len(families), 1))
    random.Random(0).shuffle(turns)
    return turns


ROUND = _round()


def subject_of(number: int) -> str:
    return ROUND[number % len(ROUND)]


def numbers(subjects: Collection[str]) -> Iterator[int]:
    return (number for number in itertools.count() if subject_of(number) in subjects)


def named(name: str) -> list[str]:
    """The subjects that `name` stands for. An operator's domain may be left out."""
    groups = {"operators": list(OPERATORS), "graphs": list(FAMILIES)}
    return groups.get(name) or [it for it in GENERATORS if name in (it, it.rpartition(".")[2])]


def make(seed: int, number: int) -> Case:
    case = Case(f"{seed}/{number}", subject_of(number))
    with np.errstate(all="ignore"):
        GENERATORS[case.subject](case)
    return case
