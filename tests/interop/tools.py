"""Checks the server against KServe's client, perf_analyzer and gRPC's health client.

Usage: tools.py PATH_TO_FANIN PERF_ANALYZER_COMMAND...
"""

import asyncio
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import grpc
import kserve
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc
from served import ECHO, Served, run_checks


def serve_echo(stack: ExitStack, folder: Path) -> Served:
    (folder / "echo.toml").write_text(ECHO)
    return Served(stack, folder)


def kserves_clients_infer(stack: ExitStack, folder: Path) -> None:
    served, rows = serve_echo(stack, folder), np.arange(8, dtype="f4").reshape(2, 4)

    async def ask() -> None:
        url = f"http://{served.http}"
        rest = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
        rpc = kserve.InferenceGRPCClient(served.grpc)
        assert await rest.is_server_live(url) and await rest.is_server_ready(url)
        assert await rest.is_model_ready(url, "echo")
        assert await rpc.is_server_ready() and await rpc.is_model_ready("echo")
        for is_binary in [False, True]:
            tensor = kserve.InferInput("x", list(rows.shape), "FP32")
            tensor.set_data_from_numpy(rows, binary_data=is_binary)
            request = kserve.InferRequest("echo", [tensor], request_id="7")
            for answer in [
                await rest.infer(url, request, model_name="echo"),
                await rpc.infer(request),
            ]:
                assert answer.id == "7"
                np.testing.assert_array_equal(answer.outputs[0].as_numpy(), rows)
        await asyncio.gather(rest.close(), rpc.close())

    asyncio.run(ask())


def grpcs_health_client_hears_of_a_drain(stack: ExitStack, folder: Path) -> None:
    served, answer = serve_echo(stack, folder), health_pb2.HealthCheckResponse
    channel = stack.enter_context(grpc.insecure_channel(served.grpc))
    health, request = (
        health_pb2_grpc.HealthStub(channel),
        health_pb2.HealthCheckRequest(),
    )
    watch = health.Watch(request)
    assert health.Check(request).status == next(watch).status == answer.SERVING
    served.stop()
    assert [it.status for it in watch] == [answer.NOT_SERVING]


def perf_analyzer_measures(stack: ExitStack, folder: Path) -> None:
    served = serve_echo(stack, folder)
    rpc = f"-i grpc -u {served.grpc}"
    for options in [
        f"-u {served.http}",
        rpc,
        f"{rpc} --streaming",
        f"{rpc} --grpc-compression-algorithm gzip",
    ]:
        common = "-m echo --shape x:2,4 --concurrency-range 4 --request-count 200"
        command = [*sys.argv[2:], *f"{common} {options}".split()]
        report = subprocess.check_output(command, text=True, timeout=120)
        assert re.search(r"Successful request count: [1-9]", report), report
        assert re.search(r"throughput: [1-9]", report), report


def perf_analyzer_streams_from_a_generator(stack: ExitStack, _: Path) -> None:
    model = "lm=hf:HuggingFaceTB/SmolLM2-135M-Instruct"
    served = Served(stack, model, "--max-tokens=2")
    options = f"-m lm -i grpc -u {served.grpc} --streaming --string-data hi"
    command = [*sys.argv[2:], *options.split(), "--request-count=3"]
    report = subprocess.check_output(command, text=True, timeout=120)
    assert re.search(r"Successful request count: [1-9]", report), report


run_checks(
    kserves_clients_infer,
    grpcs_health_client_hears_of_a_drain,
    perf_analyzer_measures,
    perf_analyzer_streams_from_a_generator,
)
