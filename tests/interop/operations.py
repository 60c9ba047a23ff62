"""Checks what an operator relies on: Triton's extensions, reloads, TLS and traces.

Usage: operations.py PATH_TO_FANIN, built with the feature `otlp`
"""

import json
import queue
import signal
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import Request, urlopen

import grpc
import numpy as np
import onnx
import tritonclient.grpc
import tritonclient.http
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from served import ECHO, Served, run_checks
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import InferenceServerException

ROWS = np.arange(4000, dtype="f4").reshape(-1, 4)


def inputs(api: object, array: np.ndarray = ROWS, name: str = "x") -> list:
    kind = "BYTES" if array.dtype == object else "FP32"
    return [api.InferInput(name, array.shape, kind).set_data_from_numpy(array)]


def refusal(call: object, *arguments: object, **options: object) -> str:
    with np.testing.assert_raises(InferenceServerException) as raised:
        call(*arguments, **options)
    return raised.exception.message()


def tritonclient_uses_the_extensions(stack: ExitStack, folder: Path) -> None:
    (folder / "echo.toml").write_text(ECHO)
    served = Served(stack, folder, "--allow-model-control")
    for api, address, form in [
        (tritonclient.grpc, served.grpc, {"as_json": True}),
        (tritonclient.http, served.http, {}),
    ]:
        client = api.InferenceServerClient(address)
        config = client.get_model_config("echo", **form)
        [tensor] = config.get("config", config)["input"]
        assert tensor["data_type"] == "TYPE_FP32", config
        assert list(map(int, tensor["dims"])) == [-1, 4], config

        keys = ["request_compression_algorithm", "response_compression_algorithm"]
        for algorithm in ["gzip", "deflate"]:
            terms = dict.fromkeys(
                ["compression_algorithm"] if form else keys, algorithm
            )
            answer = client.infer("echo", inputs(api), **terms)
            np.testing.assert_array_equal(answer.as_numpy("y"), ROWS)
        assert "sequence_" in refusal(client.infer, "echo", inputs(api), sequence_id=3)
        [statistics] = client.get_inference_statistics("echo", **form)["model_stats"]
        assert int(statistics["inference_stats"]["success"]["count"]) == 2, statistics

        client.unload_model("echo")
        index = client.get_model_repository_index(**form)
        assert "UNAVAILABLE" in str(index) and not client.is_model_ready("echo"), index
        assert "has no model" in refusal(client.load_model, "other")
        assert "config" in refusal(client.load_model, "echo", config="{}")
        client.load_model("echo")
        assert client.is_model_ready("echo")

    # Each type has the number that Triton's own messages give it.
    names = {"bool": "BOOL", "bytes": "STRING", "bf16": "BF16"}
    names |= {f"f{bits}": f"FP{bits}" for bits in [16, 32, 64]}
    names |= {f"i{bits}": f"INT{bits}" for bits in [8, 16, 32, 64]}
    names |= {f"u{bits}": f"UINT{bits}" for bits in [8, 16, 32, 64]}
    lines = [f"inputs.{it}.type = '{it}'" for it in names] + ["outputs.y = 'u8'"]
    (folder / "types.toml").write_text("\n".join(["format = 1", *lines]))
    client = tritonclient.grpc.InferenceServerClient(served.grpc)
    client.load_model("types")
    given = client.get_model_config("types").config.input
    name_of = model_config_pb2.DataType.Name
    assert {it.name: name_of(it.data_type)[5:] for it in given} == names


def a_stream_gets_a_generators_pieces(stack: ExitStack, _: Path) -> None:
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    served, api = Served(stack, f"hf:{model}", "--max-tokens=4"), tritonclient.grpc
    client, news = api.InferenceServerClient(served.grpc), queue.Queue()
    assert client.get_model_config(model).config.model_transaction_policy.decoupled
    client.start_stream(lambda result, error: news.put(error or result))
    stack.callback(client.stop_stream)
    prompt = inputs(api, np.array(["Name three rivers."], object), "prompt")
    client.async_stream_infer(model, prompt, parameters={"temperature": 1.0})
    assert "temperature" in news.get(timeout=120).message()

    client.async_stream_infer(model, prompt, request_id="7")
    pieces = []
    while True:
        result = news.get(timeout=120)
        response = result.get_response()
        assert response.id == "7"
        if response.parameters["triton_final_response"].bool_param:
            break
        pieces.extend(result.as_numpy("pieces"))
    assert len(pieces) == 4 and [b"".join(pieces)] == list(result.as_numpy("text"))
    assert pieces[0] == b"Here"
    # A stream that is open but idle does not hold a drain up.
    served.stop()


def save_scaling(path: Path, factor: int) -> None:
    """A model with 1 MB of weights, which multiplies its input."""
    helper, weights = onnx.helper, np.eye(512, dtype="f4") * factor
    ports = [[helper.make_tensor_value_info(it, 1, ["n", 512])] for it in "xy"]
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    graph = helper.make_graph(
        nodes, "m", *ports, [onnx.numpy_helper.from_array(weights, "w")]
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def no_request_fails_and_memory_is_flat_over_500_reloads(
    stack: ExitStack, folder: Path
) -> None:
    save_scaling(folder / "m.onnx", 1)
    served, is_done = Served(stack, folder), threading.Event()
    process = Path(f"/proc/{served.process.pid}")

    def call(api: object, address: str) -> int:
        client, count = api.InferenceServerClient(address), 0
        while not is_done.wait(0.005):
            answer = client.infer("m", inputs(api, np.ones((1, 512), "f4")))
            response = answer.get_response()
            is_json = isinstance(response, dict)
            version = response["model_version"] if is_json else response.model_version
            assert (answer.as_numpy("y") == int(version)).all()
            count += 1
        return count

    def usage() -> np.ndarray:
        megabytes = int((process / "statm").read_text().split()[1]) / 256
        counts = [len(list((process / it).iterdir())) for it in ["task", "fd"]]
        return np.array([megabytes, *counts])

    pool = stack.enter_context(ThreadPoolExecutor())
    stack.callback(is_done.set)
    pairs = [(tritonclient.grpc, served.grpc), (tritonclient.http, served.http)]
    clients, samples = [pool.submit(call, *pair) for pair in pairs], []
    for version in range(2, 502):
        save_scaling(folder / "m.onnx", version)
        served.process.send_signal(signal.SIGHUP)
        assert served.message() == 'note: loaded "m"\n'
        samples.append(usage())
    is_done.set()
    counts = [client.result() for client in clients]
    early, late = np.median(samples[50:100], 0), np.median(samples[-50:], 0)
    print(f"{counts} requests; megabytes, threads and files: {early} and then {late}")
    assert min(counts) > 0 and (late < early + [10, 4, 4]).all()


def both_ports_take_tls(stack: ExitStack, folder: Path) -> None:
    (folder / "echo.toml").write_text(ECHO)
    chain, key = folder / "chain.pem", folder / "key.pem"
    request = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj=/CN=t",
    ]
    request += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", chain, "-keyout", key]
    subprocess.run(request, check=True, capture_output=True)
    served = Served(stack, folder, "--tls-cert", chain, "--tls-key", key)
    api = tritonclient.grpc
    client = api.InferenceServerClient(served.grpc, ssl=True, root_certificates=chain)
    np.testing.assert_array_equal(client.infer("echo", inputs(api)).as_numpy("y"), ROWS)

    subprocess.run(request, check=True, capture_output=True)
    served.process.send_signal(signal.SIGHUP)
    assert "renewed the certificate" in served.message()
    context = ssl.create_default_context(cafile=chain)
    answer = urlopen(f"https://{served.http}/v2/health/ready", context=context)
    assert json.load(answer) == {"ready": True}


def start_collectors(stack: ExitStack, received: list) -> list[str]:
    """The addresses of one for HTTP and one for gRPC."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            received.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response_only(200)
            self.end_headers()

    class Service(otlp_grpc.TraceServiceServicer):
        def Export(self, request: object, _: object) -> object:
            received.append(request)
            return otlp.ExportTraceServiceResponse()

    http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=http.serve_forever, daemon=True).start()
    rpc = grpc.server(ThreadPoolExecutor())
    otlp_grpc.add_TraceServiceServicer_to_server(Service(), rpc)
    ports = [http.server_port, rpc.add_insecure_port("127.0.0.1:0")]
    rpc.start()
    stack.callback(http.shutdown)
    stack.callback(rpc.stop, None)
    return [f"http://127.0.0.1:{port}" for port in ports]


def a_trace_spans_three_servers_of_which_one_exports_nothing(
    stack: ExitStack, folder: Path
) -> None:
    def relay(name: str, to: str, served: Served) -> Path:
        path = folder / f"{name}.toml"
        path.write_text(f"""format = 1
            inputs.x = {{}}
            outputs.y = "call"
            nodes.call = {{ step = "remote", name = "{to}", inputs = ["x"] }}
            devices.far = {{ kind = "remote", endpoints = "{served.grpc}" }}""")
        return path

    (folder / "echo.toml").write_text(ECHO)
    received = []
    http, rpc = start_collectors(stack, received)
    last = Served(
        stack,
        folder / "echo.toml",
        OTEL_EXPORTER_OTLP_ENDPOINT=rpc,
        OTEL_EXPORTER_OTLP_PROTOCOL="grpc",
        OTEL_SERVICE_NAME="last",
    )
    middle = Served(stack, relay("middle", "echo", last))
    first = Served(
        stack, relay("first", "middle", middle), OTEL_EXPORTER_OTLP_ENDPOINT=http
    )
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}
    url, body = f"http://{first.http}/v2/models/first/infer", {"inputs": [tensor]}
    trace, parent = "1a" * 16, "2b" * 8
    # The second is not sampled.
    for header in [f"00-{trace}-{parent}-01", f"00-{'3c' * 16}-{parent}-00"]:
        headers = {"traceparent": header, "accept-encoding": "gzip, br"}
        urlopen(Request(url, json.dumps(body).encode(), headers)).read()
    first.stop()
    last.stop()

    children = {}
    for batch in [it for request in received for it in request.resource_spans]:
        attributes = {it.key: it.value.string_value for it in batch.resource.attributes}
        for span in [it for scope in batch.scope_spans for it in scope.spans]:
            assert span.trace_id.hex() == trace and not span.status.code
            label = f"{attributes['service.name']} {span.name}"
            children[span.parent_span_id.hex()] = label, span.span_id.hex()
    chain = []
    while parent in children:
        label, parent = children.pop(parent)
        chain.append(label)
    expected = "fanin ModelInfer, fanin first, fanin call, last ModelInfer, last echo"
    assert (", ".join(chain), children) == (expected, {}), (chain, children)


run_checks(
    tritonclient_uses_the_extensions,
    both_ports_take_tls,
    a_trace_spans_three_servers_of_which_one_exports_nothing,
    a_stream_gets_a_generators_pieces,
    no_request_fails_and_memory_is_flat_over_500_reloads,
)
