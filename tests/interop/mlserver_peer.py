"""Runs MLServer on 127.0.0.1, and prints its gRPC address.

Usage: mlserver_peer.py EMPTY_FOLDER MINILM.onnx THREADS

It serves `identity`, `minilm`, and `minilm-batched` with MLServer's adaptive batching.
"""

import json
import os
import socket
import sys
from pathlib import Path

import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse, ResponseOutput


class Identity(MLModel):
    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        (x,) = payload.inputs
        y = ResponseOutput(name="y", shape=x.shape, datatype=x.datatype, data=x.data)
        return InferenceResponse(model_name=self.name, outputs=[y])


class MiniLm(MLModel):
    async def load(self) -> bool:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.settings.parameters.extra["threads"]
        path = self.settings.parameters.uri
        self.session = onnxruntime.InferenceSession(path, options)
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        inputs = {it.name: NumpyCodec.decode_input(it) for it in payload.inputs}
        (hidden,) = self.session.run(["last_hidden_state"], inputs)
        output = NumpyCodec.encode_output("last_hidden_state", hidden)
        return InferenceResponse(model_name=self.name, outputs=[output])


def main(folder: Path, model: str, threads: int) -> None:
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        http, grpc = first.getsockname()[1], second.getsockname()[1]
    settings = {
        "host": "127.0.0.1",
        "http_port": http,
        "grpc_port": grpc,
        "metrics_endpoint": None,
        "parallel_workers": 0,
        "debug": False,
        "grpc_max_message_length": 1 << 28,
    }
    (folder / "settings.json").write_text(json.dumps(settings))
    minilm = {
        "implementation": "mlserver_peer.MiniLm",
        "parameters": {"uri": model, "extra": {"threads": threads}},
    }
    for name, options in {
        "identity": {"implementation": "mlserver_peer.Identity"},
        "minilm": minilm,
        "minilm-batched": minilm | {"max_batch_size": 16, "max_batch_time": 0.005},
    }.items():
        (folder / name).mkdir()
        text = json.dumps(options | {"name": name})
        (folder / name / "model-settings.json").write_text(text)
    print(f"127.0.0.1:{grpc}", flush=True)
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(1, 2)
    here = str(Path(__file__).resolve().parent)
    environment = os.environ | {"PYTHONPATH": here, "PYTHONDONTWRITEBYTECODE": "1"}
    os.chdir(folder)
    os.execvpe("mlserver", ["mlserver", "start", "."], environment)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
