"""Checks the service and cascade examples on the real models.

Usage: service.py FOLDER_OF_EXAMPLES
"""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

EXAMPLES = Path(sys.argv[1])
REFERENCE = Path(__file__).parent.parent / "data" / "minilm-reference.json"
SENTENCES = json.loads(REFERENCE.read_text(encoding="utf-8"))["sentences"]


def assert_embeds(address: str, sentences: list[dict]) -> None:
    connection = HTTPConnection(address)
    question = json.dumps({"texts": [sentence["text"] for sentence in sentences]})
    connection.request("POST", "/embed", question, {"content-type": "application/json"})
    response = connection.getresponse()
    answer = json.load(response)
    assert response.status == 200, answer
    expected = [sentence["embedding"] for sentence in sentences]
    np.testing.assert_allclose(answer["embeddings"], expected, atol=1e-4)


def padded_split_and_empty_requests_get_their_own_rows() -> None:
    options = ["--listen", "127.0.0.1:0", "--timeout-ms", "600000"]
    server = subprocess.Popen([EXAMPLES / "service", *options], stderr=subprocess.PIPE)
    try:
        address = server.stderr.readline().decode().split("//")[1].strip()
        requests = [[sentence] for sentence in SENTENCES] * 10
        requests += [[], (SENTENCES * 40)[:40]]
        with ThreadPoolExecutor(32) as clients:
            list(clients.map(lambda request: assert_embeds(address, request), requests))
        server.send_signal(signal.SIGTERM)
        assert server.wait(60) == 0
    finally:
        server.kill()


def the_cascade_checks_only_close_calls() -> None:
    command = [EXAMPLES / "cascade", "The cat sleeps.", "The cat sleeps."]
    for options, judge in [([], "int8"), (["--threshold", "0.99"], "f32")]:
        verdict = subprocess.check_output(command + options, text=True)
        assert verdict == f"the same: cosine 1.000, by the {judge} model\n", verdict


padded_split_and_empty_requests_get_their_own_rows()
the_cascade_checks_only_close_calls()
print("service and cascade: ok")
