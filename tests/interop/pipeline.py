"""Checks examples/embed.toml on the real model, and its picture with Graphviz.

Usage: pipeline.py PATH_TO_FANIN
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

TESTS = Path(__file__).parent.parent
EMBED = TESTS.parent / "examples" / "embed.toml"
REFERENCE = TESTS / "data" / "minilm-reference.json"
SENTENCES = json.loads(REFERENCE.read_text(encoding="utf-8"))["sentences"]


def fanin(*arguments: object, stdin: str = "") -> str:
    command = [sys.argv[1], *map(str, arguments)]
    return subprocess.check_output(command, input=stdin, encoding="utf-8")


def texts_give_the_reference_and_a_trace(folder: Path) -> None:
    texts = [f"--text=text={sentence['text']}" for sentence in SENTENCES]
    answer = json.loads(fanin("run", EMBED, *texts, "--json", "--trace", folder / "t"))
    expected = [sentence["embedding"] for sentence in SENTENCES]
    np.testing.assert_allclose(answer["embedding"], expected, atol=1e-4)
    events = json.loads((folder / "t").read_text())["traceEvents"]
    nodes = [event["name"] for event in events if event.get("cat") == "node"]
    assert nodes == ["tokenize", "encode", "pool", "normalize"], nodes


def lines_that_share_batches_get_their_own_rows(_: Path) -> None:
    sentences = [it for it in SENTENCES if "\n" not in it["text"]] * 20
    text = "".join(f"{sentence['text']}\n" for sentence in sentences)
    records = fanin("run", EMBED, "--lines", "text=-", stdin=text).split("\n")[:-1]
    for record, sentence in zip(records, sentences, strict=True):
        [embedding] = json.loads(record)["outputs"]["embedding"]
        np.testing.assert_allclose(embedding, sentence["embedding"], atol=1e-4)


def graphviz_shows_a_name_as_it_is(folder: Path) -> None:
    name = '<b>"x"</b> &amp; \\N \\'
    (folder / "p.toml").write_text(
        f"format = 1\n[inputs.'{name}']\n[outputs]\nsame = '{name}'"
    )
    dot = fanin("graph", folder / "p.toml", "--format", "dot")
    drawn = json.loads(subprocess.check_output(["dot", "-Tjson"], input=dot, text=True))
    assert name in [it.get("text") for it in drawn["objects"][0]["_ldraw_"]], drawn


for check in [
    texts_give_the_reference_and_a_trace,
    lines_that_share_batches_get_their_own_rows,
    graphviz_shows_a_name_as_it_is,
]:
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(scratch))
    print(f"{check.__name__} ... ok")
