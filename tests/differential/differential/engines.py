"""The two engines: fanin behind its runner's pipes, and ONNX Runtime in this process."""

import ctypes
import json
import math
import os
import select
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from .dtypes import BF16, BY_NAME, NAMES, Array, code

RUNNER_PATIENCE_SECONDS = 20


@dataclass(frozen=True)
class Failure:
    """fanin gave no outputs."""

    message: str
    # A panic, a crash or a hang, as opposed to an error.
    is_fatal: bool


class Runner:
    """The process that runs fanin. It is started when needed, and so again after a crash."""

    def __init__(self, program: Path, folder: Path) -> None:
        self._program = program
        self._model = folder / "model.onnx"
        self._log = folder / "stderr"
        self._process: subprocess.Popen[bytes] | None = None
        self._unread = bytearray()
        self._deadline = 0.0

    def run(self, model: onnx.ModelProto, feeds: Mapping[str, Array]) -> dict[str, Array] | Failure:
        # A new file each time: some file systems flush one that is truncated and written again.
        self._model.unlink(missing_ok=True)
        self._model.write_bytes(model.SerializeToString())
        self._deadline = time.monotonic() + RUNNER_PATIENCE_SECONDS
        try:
            self._send(feeds)
            return self._receive()
        except TimeoutError:
            self.stop()
            return Failure(f"hangs: no answer in {RUNNER_PATIENCE_SECONDS} s", is_fatal=True)
        except (EOFError, BrokenPipeError):
            status = self.stop()
            last_words = self._log.read_text(errors="replace").strip()[-300:]
            return Failure(f"crashes with status {status}: {last_words}", is_fatal=True)

    def stop(self) -> int | None:
        process, self._process = self._process, None
        self._unread.clear()
        if process is None:
            return None
        process.kill()
        process.communicate()
        return process.returncode

    def _send(self, feeds: Mapping[str, Array]) -> None:
        if self._process is None:
            with self._log.open("wb") as log:
                pipe = subprocess.PIPE
                self._process = subprocess.Popen([self._program], stdin=pipe, stdout=pipe, stderr=log)
        inputs = [{"name": name, "dtype": NAMES[it.dtype], "shape": it.shape} for name, it in feeds.items()]
        line = json.dumps({"model": str(self._model), "inputs": inputs}) + "\n"
        assert self._process.stdin
        self._process.stdin.write(b"".join([line.encode(), *(it.tobytes() for it in feeds.values())]))
        self._process.stdin.flush()

    def _receive(self) -> dict[str, Array] | Failure:
        while b"\n" not in self._unread:
            self._read_more()
        answer = json.loads(self._take(self._unread.index(b"\n") + 1))
        if failure := answer.get("failure"):
            if failure["panic"]:
                return Failure(f"{failure['stage']} {failure['panic']}", is_fatal=True)
            message = failure["message"].replace(str(self._model), self._model.name)
            return Failure(f"{failure['stage']}, {failure['kind']}: {message}", is_fatal=False)
        outputs = {}
        for header in answer["outputs"]:
            dtype, shape = BY_NAME[header["dtype"]], header["shape"]
            elements = self._take(math.prod(shape) * dtype.itemsize)
            outputs[header["name"]] = np.frombuffer(elements, dtype).reshape(shape)
        return outputs

    def _take(self, count: int) -> bytes:
        while len(self._unread) < count:
            self._read_more()
        taken = bytes(self._unread[:count])
        del self._unread[:count]
        return taken

    def _read_more(self) -> None:
        assert self._process and self._process.stdout
        pipe = self._process.stdout.fileno()
        if not select.select([pipe], [], [], max(self._deadline - time.monotonic(), 0))[0]:
            raise TimeoutError
        if not (more := os.read(pipe, 1 << 16)):
            raise EOFError
        self._unread += more


def run_on_ort(model: onnx.ModelProto, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """Runs the operators as they are written. It raises errors of many classes, and may crash."""
    ort.set_default_logger_severity(4)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 4
    session = ort.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
    )
    names = [output.name for output in model.graph.output]
    results = session.run_with_ort_values(names, {name: _to_ort(it) for name, it in feeds.items()})
    return {name: _from_ort(value) for name, value in zip(names, results, strict=True)}


def _to_ort(array: Array) -> ort.OrtValue:
    if array.dtype == BF16:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), code(BF16))
    return ort.OrtValue.ortvalue_from_numpy(array)


def _from_ort(value: ort.OrtValue) -> Array:
    if value.element_type() == code(BF16):
        elements = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        return np.frombuffer(elements, BF16).reshape(value.shape())
    return np.array(value.numpy())
