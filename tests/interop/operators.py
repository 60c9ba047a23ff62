"""Runs the ONNX project's operator tests through the `fanin` command.

Usage: operators.py PATH_TO_FANIN [NAME_PART]

On the embedded device enough of them must be right and none wrong. What it refuses must be right
on `embedded,ort`, or refused there too. And what the partitioner infers about each operator's
outputs must be true.
"""

import copy
import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

FANIN = sys.argv[1]
FEWEST_RIGHT = 1800
RANDOM = ("Bernoulli", "Multinomial", "Random")


def is_exempt(case: TestCase) -> bool:
    """Whether its results are random."""
    types = [node.op_type for node in case.model.graph.node]
    drops_at_random = "training_dropout" in case.name and "zero_ratio" not in case.name
    return drops_at_random or any(name.startswith(RANDOM) for name in types)


def as_arrays(values: list[object]) -> list[np.ndarray] | None:
    """None unless NumPy files can hold them all."""
    arrays = []
    for value in values:
        if isinstance(value, onnx.TensorProto):
            value = onnx.numpy_helper.to_array(value)
        if not isinstance(value, np.ndarray | np.generic):
            return None
        array = np.asarray(value)
        if array.dtype == object:
            array = array.astype(str)
        if array.dtype.isbuiltin == 2 or array.dtype.kind not in "biufU":
            return None
        arrays.append(array)
    return arrays


def is_right(got: np.ndarray, expected: np.ndarray) -> bool:
    if got.shape != expected.shape:
        return False
    if expected.dtype.kind == "U":
        return bool((got == expected).all())
    if got.dtype != expected.dtype:
        return False
    if expected.dtype.kind != "f":
        return bool((got == expected).all())
    rtol, atol = (1e-2, 1e-2) if expected.dtype == np.float16 else (1e-3, 1e-4)
    return bool(np.allclose(got, expected, rtol, atol, equal_nan=True))


def fanin(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [FANIN, *map(str, arguments)]
    result = subprocess.run(command, check=False, capture_output=True, text=True)
    assert result.returncode in (0, 1), (command, result.returncode, result.stderr)
    return result


def verdict(
    folder: Path, names: list[str], expected: list[np.ndarray], device: str
) -> tuple[str, str]:
    inputs, outputs = folder / "in.npz", folder / "out.npz"
    options = ["--inputs", inputs, "--output", outputs, "--device", device]
    result = fanin("run", folder / "model.onnx", *options)
    if result.returncode:
        return "refused", result.stderr.strip()
    with np.load(outputs) as got:
        right = all(is_right(got[name], want) for name, want in zip(names, expected))
    return "right" if right else "wrong", ""


def inference(
    folder: Path, model: onnx.ModelProto, expected: list[np.ndarray]
) -> tuple[str, str]:
    """Hides the outputs behind copies, cuts there, and reads what the first part declares."""
    model = copy.deepcopy(model)
    truth = {output.name: want for output, want in zip(model.graph.output, expected)}
    for output in model.graph.output:
        hidden, output.name = output.name, output.name + "_copy"
        model.graph.node.append(helper.make_node("Identity", [hidden], [output.name]))
    onnx.save(model, folder / "hidden.onnx")
    cut = ["--at", next(iter(truth)), "--out", folder / "parts"]
    result = fanin("partition", folder / "hidden.onnx", *cut)
    if result.returncode:
        return "refused", result.stderr.strip()
    for value in onnx.load(folder / "parts" / "part0.onnx").graph.output:
        if (want := truth.get(value.name)) is None:
            continue
        tensor = value.type.tensor_type
        dtype = np.dtype(object) if want.dtype.kind == "U" else want.dtype
        dims = tensor.shape.dim
        fits = not tensor.HasField("shape") or (
            len(dims) == want.ndim
            and all(
                not dim.HasField("dim_value") or dim.dim_value == extent
                for dim, extent in zip(dims, want.shape)
            )
        )
        if not fits or tensor.elem_type != helper.np_dtype_to_tensor_dtype(dtype):
            return "wrong", f"{helper.printable_value_info(value)} is {want.shape}"
    return "right", ""


def check(case: TestCase) -> dict[str, tuple[str, str]]:
    inputs, expected = (as_arrays(values) for values in case.data_sets[0])
    if inputs is None or expected is None:
        return {"embedded": ("not arrays", "")}
    graph = case.model.graph
    names = [output.name for output in graph.output]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        onnx.save(case.model, folder / "model.onnx")
        np.savez(folder / "in.npz", **{i.name: x for i, x in zip(graph.input, inputs)})
        results = {"inference": inference(folder, case.model, expected)}
        if is_exempt(case):
            return results | {"embedded": ("exempt", "")}
        results["embedded"] = verdict(folder, names, expected, "embedded")
        if results["embedded"][0] == "refused":
            both, alone = (
                verdict(folder, names, expected, own) for own in ("embedded,ort", "ort")
            )
            # Only what ONNX Runtime gets right alone says anything about the placing.
            if alone[0] == "right":
                results["embedded,ort"] = both
        return results


def main() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    chosen = sys.argv[2:]
    cases = [case for case in cases if all(part in case.name for part in chosen)]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        results = list(threads.map(check, cases))

    counts: Counter[tuple[str, str]] = Counter()
    for case, result in zip(cases, results):
        for subject, (outcome, detail) in result.items():
            counts[subject, outcome] += 1
            if outcome == "wrong" or (chosen and detail):
                print(subject, outcome, case.name, detail)
    for (subject, outcome), count in sorted(counts.items()):
        print(f"{subject:<14}{outcome:<12}{count:>5}")
    assert not any(outcome == "wrong" for _, outcome in counts)
    assert chosen or counts["embedded", "right"] >= FEWEST_RIGHT


main()
