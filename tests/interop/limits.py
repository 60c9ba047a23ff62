"""Sends requests at and past each limit to a server whose memory is capped.

Usage: limits.py PATH_TO_FANIN, which should be a release build
"""

import json
import resource
import struct
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import requests
from onnx import TensorProto, helper, save
from served import ECHO, FANIN, Served, run_checks

CAP = 1536 << 20
EMBEDDER = "hf:sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "hf:cross-encoder/ms-marco-MiniLM-L6-v2"


def capped(stack: ExitStack, *arguments: object) -> Served:
    """The server inherits the limit, past which an allocation aborts it."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, before[1]))
    try:
        return Served(stack, *arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def post(server: Served, path: str, body: bytes | dict) -> tuple[int, str]:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    answer = requests.post(f"http://{server.http}{path}", data, timeout=300)
    return answer.status_code, answer.text[:400]


def check(server: Served, path: str, body: bytes | dict, status: int, cause="") -> None:
    answer = post(server, path, body)
    assert answer[0] == status and cause in answer[1], (path, answer)


def flood(server: Served, path: str, body: bytes | dict, clients: int) -> set[int]:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()

    def status(_: int) -> int:
        try:
            return post(server, path, data)[0]
        except requests.ConnectionError:
            # A request that is refused while it arrives may lose its connection.
            return 429

    with ThreadPoolExecutor(clients) as pool:
        statuses = set(pool.map(status, range(clients)))
    assert statuses <= {200, 400, 413, 422, 429}, statuses
    assert requests.get(f"http://{server.http}/v2/health/live", timeout=60).ok
    return statuses


def texts(stack: ExitStack, _: Path) -> None:
    server = capped(stack, EMBEDDER, RERANKER)
    check(server, "/v1/embeddings", {"input": ["a"] * 2048}, 200)
    check(server, "/v1/embeddings", {"input": ["a"] * 2049}, 400, "2048")
    check(server, "/v1/embeddings", {"input": "a cat " * 5_000_000}, 200)
    tokenize = f"/models/{EMBEDDER[3:]}/tokenize"
    check(server, tokenize, {"inputs": "a " * 1_000_000}, 200)
    check(server, tokenize, {"inputs": "a " * 1_100_000}, 422, "1048576")
    query = {"query": "a " * 100_000, "documents": ["b"] * 2000}
    check(server, "/v2/rerank", query, 400, "query")
    flood(server, "/v1/embeddings", {"input": "a cat " * 10_000_000}, 32)
    flood(server, "/v1/embeddings", {"input": [[1] * 20_000_000]}, 8)
    flood(server, "/v1/embeddings", {"input": [""] * 15_000_000}, 8)
    flood(server, tokenize, {"inputs": "a " * 1_000_000}, 16)
    check(server, "/v1/embeddings", {"input": "a"}, 200)


def entities(stack: ExitStack, _: Path) -> None:
    server = capped(stack, "hf:dslim/bert-base-NER")
    check(server, "/", {"inputs": "Ada lives in Lisbon. " * 300}, 200)
    check(server, "/", {"inputs": "a " * 2_000_000}, 422, "1048576")
    flood(server, "/", {"inputs": "a " * 20_000_000}, 8)


def grey_png(width: int, height: int) -> bytes:
    def chunk(data: bytes) -> bytes:
        check = struct.pack(">I", zlib.crc32(data))
        return struct.pack(">I", len(data) - 4) + data + check

    header = b"IHDR" + struct.pack(">II5B", width, height, 8, 0, 0, 0, 0)
    rows = b"IDAT" + zlib.compress(bytes((width + 1) * height), 1)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, rows, b"IEND"]))


def images(stack: ExitStack, folder: Path) -> None:
    tensor = helper.make_tensor_value_info
    pixels = tensor("x", TensorProto.FLOAT, ["batch", 3, 1, 1])
    logits = tensor("logits", TensorProto.FLOAT, ["batch", 3])
    flatten = helper.make_node("Flatten", ["x"], ["logits"])
    graph = helper.make_graph([flatten], "image", [pixels], [logits])
    save(helper.make_model(graph), folder / "model.onnx")
    config = {"architectures": ["ViTForImageClassification"], "num_labels": 3}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "vit"}))
    (folder / "preprocessor_config.json").write_text('{"size": 1}')

    server, largest = capped(stack, folder), grey_png(10_000, 10_000)
    check(server, "/", largest, 200)
    check(server, "/", grey_png(10_001, 10_000), 422, "pixels")
    check(server, "/", grey_png(65_536, 1), 422, "65535")
    assert flood(server, "/", largest, 16) == {200}


def generation(stack: ExitStack, _: Path) -> None:
    server = capped(stack, "hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    path, short = "/v1/completions", {"prompt": "a", "max_tokens": 1}
    check(server, path, short | {"n": 128, "stop": ["b" * 1024] * 64}, 200)
    check(server, path, short | {"n": 129}, 400, "128")
    check(server, path, short | {"stop": ["b"] * 65}, 400, "64")
    check(server, path, short | {"prompt": "a " * 9000}, 400, "tokens")
    check(server, path, short | {"prompt": "a " * 9_000_000}, 413, "16777216")
    schema = {"name": "a", "schema": {"enum": ["a" * 1000] * 1100}}
    output = {"response_format": {"type": "json_schema", "json_schema": schema}}
    check(server, path, short | output, 400, "schema")
    messages = [{"role": "user", "content": "a"}] * 400_000
    flood(server, "/v1/chat/completions", {"messages": messages}, 8)
    flood(server, path, short | {"prompt": "a " * 8_000_000}, 16)
    check(server, path, short, 200)


def archives(_: ExitStack, folder: Path) -> None:
    def run(rows: int) -> subprocess.CompletedProcess:
        np.savez_compressed(folder / "in.npz", x=np.zeros((rows, 4), np.float32))
        command = ["prlimit", f"--data={CAP}", FANIN, "run", folder / "echo.toml"]
        command += ["--inputs", folder / "in.npz"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    (folder / "echo.toml").write_text(ECHO)
    assert run(32 << 20).returncode == 0
    assert "takes 2.0 GiB of memory" in run(64 << 20).stderr


run_checks(texts, entities, images, generation, archives)
