"""Where generators sign up."""

from collections.abc import Callable
from typing import TypeAlias

from .builder import MICROSOFT
from .case import Case

Generator: TypeAlias = Callable[[Case], None]

OPERATORS: dict[str, Generator] = {}
FAMILIES: dict[str, Generator] = {}
# How many turns an operator gets in a round, if not one.
TURNS: dict[str, int] = {}


def operators(names: str, turns: int = 1, domain: str = "") -> Callable[[Generator], Generator]:
    """Registers the generator for these operators. Those with many attributes deserve more turns."""

    def register(generator: Generator) -> Generator:
        for name in names.split():
            subject = f"{domain}.{name}" if domain else name
            OPERATORS[subject], TURNS[subject] = generator, turns
        return generator

    return register


def microsoft(names: str, turns: int = 1) -> Callable[[Generator], Generator]:
    return operators(names, turns, MICROSOFT)


def family(turns: int = 1) -> Callable[[Generator], Generator]:
    """Registers a generator of graphs under its own name."""

    def register(generator: Generator) -> Generator:
        FAMILIES[generator.__name__], TURNS[generator.__name__] = generator, turns
        return generator

    return register
