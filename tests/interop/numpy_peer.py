"""Checks `fanin run` on files that NumPy and ONNX write, against ONNX Runtime.

Usage: numpy_peer.py PATH_TO_FANIN
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

Arrays = dict[str, np.ndarray]


def save_model(
    path: Path,
    nodes: list[onnx.NodeProto],
    inputs: Arrays,
    outputs: dict[str, np.dtype],
    weights: Arrays | None = None,
) -> None:
    """Weights go to a file of their own."""

    def declare(name: str, dtype: np.dtype) -> onnx.ValueInfoProto:
        element_type = helper.np_dtype_to_tensor_dtype(dtype.newbyteorder("="))
        return helper.make_tensor_value_info(name, element_type, None)

    graph = helper.make_graph(
        nodes,
        "test",
        [declare(name, array.dtype) for name, array in inputs.items()],
        [declare(name, dtype) for name, dtype in outputs.items()],
        [numpy_helper.from_array(w, name) for name, w in (weights or {}).items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    onnx.save(
        model,
        path,
        save_as_external_data=bool(weights),
        location=f"{path.name}.data",
        size_threshold=0,
    )


def run(model: Path, *arguments: str) -> Arrays:
    output = model.with_suffix(".out.npz")
    command = [sys.argv[1], "run", str(model), *arguments, "--output", str(output)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    with np.load(output) as archive:
        return dict(archive)


def arrays_survive_the_round_trip(folder: Path) -> None:
    grid = np.arange(24).reshape(2, 3, 4)
    types = ["f2", "f4", "f8", "i1", "i4", "i8", "u1", "?", ">f4", ">i8"]
    arrays = [grid.astype(dtype) for dtype in types]
    arrays += [np.array(1.5, "f2"), np.array(True), np.zeros((0, 3), "f4")]
    arrays += [grid.T, np.asfortranarray(grid), grid[:, ::2]]
    inputs = {f"in{index}": array for index, array in enumerate(arrays)}
    renamed = {name: f"/stage.1/{name}:é" for name in inputs}
    nodes = [helper.make_node("Identity", [old], [new]) for old, new in renamed.items()]
    model = folder / "identity.onnx"
    save_model(model, nodes, inputs, {renamed[n]: a.dtype for n, a in inputs.items()})

    np.savez(folder / "plain.npz", **inputs)
    np.savez_compressed(folder / "compressed.npz", **inputs)
    separate = []
    for index, (name, array) in enumerate(inputs.items()):
        with (folder / f"{name}.npy").open("wb") as file:
            np.lib.format.write_array(file, array, version=(index % 3 + 1, 0))
        separate += ["--input", f"{name}={folder / name}.npy"]

    archives = [["--inputs", f"{folder}/{n}.npz"] for n in ["plain", "compressed"]]
    for arguments in [*archives, separate]:
        outputs = run(model, *arguments)
        assert list(outputs) == list(renamed.values())
        for name, array in inputs.items():
            native = array.astype(array.dtype.newbyteorder("="))
            np.testing.assert_array_equal(outputs[renamed[name]], native, strict=True)


def empty_archives_work_both_ways(folder: Path) -> None:
    np.savez(folder / "empty.npz")
    save_model(folder / "empty.onnx", [], {}, {})
    assert run(folder / "empty.onnx", "--inputs", str(folder / "empty.npz")) == {}


def a_classifier_agrees_with_onnx_runtime(folder: Path) -> None:
    random = np.random.default_rng(1)
    inputs = {"x": random.standard_normal((5, 32), "f4")}
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["scores"], axis=1),
        helper.make_node("ArgMax", ["scores"], ["label"], axis=1, keepdims=0),
    ]
    outputs = {"scores": np.dtype("f4"), "label": np.dtype("i8")}
    model = folder / "classifier.onnx"
    save_model(model, nodes, inputs, outputs, {"w": random.random((32, 10), "f4")})
    np.savez(folder / "x.npz", **inputs)

    ours = run(model, "--inputs", str(folder / "x.npz"))
    theirs = onnxruntime.InferenceSession(model).run(list(outputs), inputs)
    for name, expected in zip(outputs, theirs, strict=True):
        np.testing.assert_allclose(ours[name], expected, atol=1e-5, strict=True)


if __name__ == "__main__":
    onnxruntime.disable_telemetry_events()
    for check in [
        arrays_survive_the_round_trip,
        empty_archives_work_both_ways,
        a_classifier_agrees_with_onnx_runtime,
    ]:
        with tempfile.TemporaryDirectory() as scratch:
            check(Path(scratch))
        print(f"{check.__name__} ... ok")
