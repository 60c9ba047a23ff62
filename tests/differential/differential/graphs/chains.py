"""Random graphs, in which values are used twice, are outputs too, or are known at load."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from ..case import Case
from ..dtypes import F16, F32, F64, I32, I64
from ..registry import family
from . import steps
from .web import Unfit, Value, Web

Step = Callable[[Web, Value], None]

SCALAR_STEPS: list[Step] = [
    *[steps.arithmetic] * 4,
    *[steps.select, steps.cast, steps.compare] * 2,
    steps.unary,
    steps.rearrange,
    steps.concat,
    steps.reduce,
]
ALL_STEPS = [*SCALAR_STEPS, steps.unary, steps.rearrange, steps.layer, steps.measure, steps.use_as_size]


def grow(web: Web, options: Sequence[Step], tries: int) -> None:
    for _ in range(tries):
        with suppress(Unfit):
            web.case.pick(*options)(web, web.recent())


@family(turns=5)
def random_graph(case: Case) -> None:
    web, dtype = Web(case), case.pick(F32, F32, F32, F32, I64, I32, F64, F16)
    shape = case.shape(0, 4)
    web.input(case.plain(dtype, case.narrower(shape)))
    web.input(case.plain(dtype, shape))
    grow(web, ALL_STEPS, case.between(3, 12))
    web.finish()


@family(turns=4)
def constant_folding(case: Case) -> None:
    """Arithmetic on small constants, which then meets an input."""
    web, dtype = Web(case), case.pick(F32, F32, F32, I64, I64, I32, F64)
    for _ in range(2):
        shape = case.pick((), (), (1,), (3,), (1, 1), (2, 3))
        array = case.integers(dtype, shape, -9, 9) if case.chance(0.7) else case.plain(dtype, shape)
        web.values.append(web.constant(array))
    grow(web, SCALAR_STEPS, case.between(2, 7))
    folded = web.values[-1]
    web.input(case.plain(case.usually(folded.dtype, F32), case.usually((2, *folded.shape), (3, 4))))
    grow(web, [steps.arithmetic, steps.arithmetic, steps.select, steps.use_as_size], 3)
    web.finish()


@family(turns=4)
def shape_arithmetic(case: Case) -> None:
    """Arithmetic on the sizes of inputs, which an engine may do at load with symbols."""
    web = Web(case)
    inputs = [web.input(case.plain(F32, case.shape(1, 4))) for _ in range(case.between(1, 2))]
    for x in inputs:
        steps.measure(web, x)
    grow(web, [*SCALAR_STEPS, *[steps.use_as_size] * 4, steps.select, steps.measure], case.between(3, 12))
    web.finish()
