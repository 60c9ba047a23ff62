"""Checks both directions of the Open Inference Protocol against real peers.

Usage: protocol.py PATH_TO_FANIN
"""

import json
import re
import subprocess
import sys
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families
from served import EMBED, FANIN, HERE, Served, run_checks, start, wait_until
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

REFERENCE = HERE.parent / "data" / "minilm-reference.json"
SENTENCES = json.loads(REFERENCE.read_text(encoding="utf-8"))["sentences"]
TEXTS = [sentence["text"] for sentence in SENTENCES]
EMBEDDINGS = [sentence["embedding"] for sentence in SENTENCES]
MINILM = "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


def successes(served: Served) -> float:
    connection = HTTPConnection(served.http)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    samples = next(it.samples for it in families if it.name == "fanin_runs")
    return sum(it.value for it in samples if it.labels["outcome"] == "ok")


def fanin(*arguments: object) -> str:
    return subprocess.check_output([FANIN, *map(str, arguments)], encoding="utf-8")


def assert_embeds(pipeline: Path) -> None:
    answer = fanin("run", pipeline, *[f"--text=text={it}" for it in TEXTS], "--json")
    np.testing.assert_allclose(json.loads(answer)["embedding"], EMBEDDINGS, atol=1e-4)


def with_remote_encoder(folder: Path, endpoints: list[str], node: str) -> Path:
    device = f'kind = "remote"\nendpoints = {json.dumps(endpoints)}'
    text = EMBED.read_text().replace('kind = "embedded"', device)
    text = re.sub("batch = .*", "", text.replace(f'model = "{MINILM}"', node))
    (folder / "remote.toml").write_text(text)
    return folder / "remote.toml"


def tritonclient_gets_the_reference_and_every_type(
    stack: ExitStack, folder: Path
) -> None:
    (folder / "echo.toml").write_text("format = 1\ninputs.x = {}\noutputs.y = 'x'")
    served = Served(stack, EMBED, folder / "echo.toml")
    for api, address, form in [
        (tritonclient.grpc, served.grpc, {}),
        (tritonclient.http, served.http, {"binary_data": False}),
        (tritonclient.http, served.http, {"binary_data": True}),
    ]:
        client = api.InferenceServerClient(address)
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("embed") and not client.is_model_ready("absent")
        assert "binary_tensor_data" in str(client.get_server_metadata())
        assert "BYTES" in str(client.get_model_metadata("embed"))
        types = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]
        types += ["f2"] if form.get("binary_data", True) else []
        arrays = [np.arange(6).reshape(2, 3).astype(it) for it in types]
        cases = [("echo", "x", array, "y", array) for array in arrays]
        cases += [("embed", "text", np.array(TEXTS, object), "embedding", EMBEDDINGS)]
        for model, name, array, output, expected in cases:
            tensor = api.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
            tensor.set_data_from_numpy(array, **form)
            outputs = [api.InferRequestedOutput(output, **form)]
            terms = {"request_id": "7", "priority": 1, "timeout": 60_000_000}
            answer = client.infer(model, [tensor], outputs=outputs, **terms)
            np.testing.assert_allclose(answer.as_numpy(output), expected, atol=1e-4)
        for model, terms, statuses in [
            ("absent", {}, ["404", "StatusCode.NOT_FOUND"]),
            ("echo", {}, ["400", "StatusCode.INVALID_ARGUMENT"]),
            ("embed", {"timeout": 1}, ["504", "StatusCode.DEADLINE_EXCEEDED"]),
        ]:
            with np.testing.assert_raises(InferenceServerException) as raised:
                client.infer(model, [tensor], **terms)
            assert raised.exception.status() in statuses, raised.exception
    served.stop()


def a_graph_with_its_encoder_on_mlserver_gets_the_reference(
    stack: ExitStack, folder: Path
) -> None:
    fanin("partition", MINILM, "--parts", "1", "--out", folder)
    (folder / "peer").mkdir()
    peer = [HERE / "mlserver_peer.py", folder / "peer", folder / "part0.onnx", 1]
    process = start(stack, sys.executable, *peer, stdout=subprocess.PIPE)
    address = process.stdout.readline().strip()

    def is_ready() -> bool:
        assert process.poll() is None, (folder / "peer" / "log").read_text()
        try:
            client = tritonclient.grpc.InferenceServerClient(address)
            return client.is_model_ready("minilm")
        except InferenceServerException:
            return False

    wait_until(is_ready)
    node = """step = "remote"
        name = "minilm"
        signature.inputs = { input_ids = {}, attention_mask = {}, token_type_ids = {} }
        signature.outputs.last_hidden_state.type = "f32" """
    assert_embeds(with_remote_encoder(folder, [address], node))


def two_parts_run_on_two_servers(stack: ExitStack, folder: Path) -> None:
    fanin("partition", MINILM, "--parts", "2", "--out", folder)
    text = (folder / "pipeline.toml").read_text()
    servers = [Served(stack, folder / f"part{n}.onnx") for n in range(2)]
    for n, served in enumerate(servers):
        text = text.replace('device = "embedded"', f'device = "far{n}"', 1)
        text += f'[devices.far{n}]\nkind = "remote"\nendpoints = "{served.grpc}"\n'
    (folder / "pipeline.toml").write_text(text)
    ids = np.array([SENTENCES[0]["input_ids"]])
    tokens = {"attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    np.savez(folder / "in.npz", input_ids=ids, **tokens)

    arguments = [folder / "pipeline.toml", "--inputs", folder / "in.npz", "--json"]
    mean = np.mean(json.loads(fanin("run", *arguments))["last_hidden_state"][0], 0)
    np.testing.assert_allclose(mean / np.linalg.norm(mean), EMBEDDINGS[0], atol=1e-4)
    assert [successes(served) for served in servers] == [1, 1]


def a_replica_that_is_killed_under_load_fails_nothing_and_rejoins(
    stack: ExitStack, folder: Path
) -> None:
    replicas = [Served(stack, MINILM), Served(stack, MINILM)]
    node = 'step = "remote"\nname = "model"\nretry.attempts = 3'
    pipeline = with_remote_encoder(folder, [it.grpc for it in replicas], node)
    lines = start(stack, "yes", TEXTS[0], stdout=subprocess.PIPE)
    command = [FANIN, "run", pipeline, "--lines=text=-", "--output", folder / "out"]
    client = start(stack, *command, stdin=lines.stdout)

    wait_until(lambda: successes(replicas[0]) > 50)
    replicas[0].process.kill()
    before = successes(replicas[1])
    wait_until(lambda: successes(replicas[1]) > before + 50)
    restarted = Served(stack, MINILM, grpc=replicas[0].grpc)
    wait_until(lambda: successes(restarted) > 50)
    lines.kill()
    assert client.wait(120) == 0
    # The last line may have been cut short.
    for record in (folder / "out").read_text(encoding="utf-8").splitlines()[:-1]:
        [embedding] = json.loads(record)["outputs"]["embedding"]
        np.testing.assert_allclose(embedding, EMBEDDINGS[0], atol=1e-4)


run_checks(
    tritonclient_gets_the_reference_and_every_type,
    a_graph_with_its_encoder_on_mlserver_gets_the_reference,
    two_parts_run_on_two_servers,
    a_replica_that_is_killed_under_load_fails_nothing_and_rejoins,
)
