"""Shows one case in full, and saves it."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from . import catalog
from .dtypes import NAMES, Array
from .engines import Runner
from .judge import Outcome, Trial

LINE_WIDTH = 240


def replay(program: Path, seed: int, number: int, save_to: Path | None) -> Outcome:
    trial = Trial(catalog.make(seed, number))
    case = trial.case
    # Before anything runs, in case ONNX Runtime ends this process.
    print(f"case {number} of seed {seed}: {case.subject}")
    for line in onnx.printer.to_text(trial.model).splitlines():
        print(line if len(line) <= LINE_WIDTH else f"{line[: LINE_WIDTH - 3]}...")
    _show("weights", {it.name: numpy_helper.to_array(it) for it in trial.model.graph.initializer})
    _show("inputs", case.feeds)

    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(program, Path(folder))
        outcome = trial.judge(runner)
        runner.stop()
    for engine, outputs in trial.results.items():
        _show(engine, outputs)
    print(f"\n{outcome.verdict.value}  {outcome.detail}")

    if save_to:
        save_to.mkdir(parents=True, exist_ok=True)
        onnx.save(trial.model, save_to / "model.onnx")
        for title, arrays in {"inputs": case.feeds, **trial.results}.items():
            np.savez(save_to / f"{title.lower().replace(' ', '-')}.npz", allow_pickle=False, **arrays)
    return outcome


def _show(title: str, arrays: Mapping[str, Array]) -> None:
    if arrays:
        print(f"\n{title}:")
    for name, array in arrays.items():
        elements = " ".join(str(it) for it in array.ravel()[:24]) + " ..." * (array.size > 24)
        print(f"  {name}: {NAMES.get(array.dtype, array.dtype)}{list(array.shape)}  {elements}", flush=True)
