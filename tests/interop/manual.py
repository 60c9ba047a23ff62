"""Runs the shell lines and the pipeline files of the manual, as its pages have them.

Usage: manual.py FOLDER_OF_THE_PROGRAMS
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from onnx import TensorProto, helper, save

PROGRAMS = Path(sys.argv[1]).resolve()
ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These take minutes, and are run by `tests/install` and `.ci/run`.
RUN_ELSEWHERE = ["cargo install --locked", "cargo test --workspace"]


def blocks(language: str) -> list[str]:
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert found, f"the manual has no {language}"
    return found


def run(folder: Path, program: str, *arguments: str) -> bytes:
    command = [PROGRAMS / program, *arguments]
    return subprocess.check_output(command, cwd=folder)


def serve_and_call(folder: Path, serve: list[str], curls: list[list[str]]) -> None:
    on_free_ports = ["0" if word.isdigit() else word for word in serve[1:]]
    port = [] if "--http" in serve else ["--http", "0"]
    command = [PROGRAMS / "fanin", *on_free_ports, *port]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as it:
        try:
            address = re.findall(r"127\.0\.0\.1:\d+", it.stderr.readline())[0]
            for curl in curls:
                call = [re.sub(r"^[\w.]+:8000", address, word) for word in curl]
                assert call != curl
                options = ["--silent", "--fail-with-body", "--noproxy", "*"]
                answer = json.loads(subprocess.check_output([*call, *options]))
                assert {"outputs", "data", "results"} & answer.keys(), answer
        finally:
            it.terminate()


def shell_lines_run(folder: Path) -> None:
    shutil.copytree(ROOT / "examples", folder / "examples")
    text = "".join(blocks("sh"))
    lines = [shlex.split(line, comments=True) for line in text.splitlines()]
    while lines:
        match words := lines.pop(0):
            case ["fanin", "serve", *_]:
                curls = []
                while lines and lines[0][0] == "curl":
                    curls.append(lines.pop(0))
                serve_and_call(folder, words, curls)
            case ["fanin", *arguments]:
                run(folder, "fanin", *arguments)
            case ["cargo", "run", "--release", "--example", name, "--", *arguments]:
                run(ROOT, f"examples/{name}", *arguments)
            case ["cargo", "run", "--release", "-p", name, "--", *arguments]:
                run(folder, name, *arguments, "--rounds=1", "--case=chain-5/1")
            case _:
                assert " ".join(words[:3]) in RUN_ELSEWHERE, f"nothing runs {words}"


def pipeline_files_are_read(folder: Path) -> None:
    tensor = helper.make_tensor_value_info
    image = tensor("image", TensorProto.FLOAT, ["batch", 3, 224, 224])
    scores = tensor("scores", TensorProto.FLOAT, ["batch", 3 * 224 * 224])
    flatten = helper.make_node("Flatten", ["image"], ["scores"])
    graph = helper.make_graph([flatten], "resnet", [image], [scores])
    save(helper.make_model(graph), folder / "resnet.onnx")
    for text in blocks("toml"):
        (folder / "page.toml").write_text(text, encoding="utf-8")
        # `inspect` loads nothing, so it calls none of the servers that a page names.
        shown = run(folder, "fanin", "inspect", "page.toml").decode()
        assert all(name in shown for name in tomllib.loads(text)["outputs"]), shown


def records_look_as_shown(_: Path) -> None:
    embed = str(ROOT / "examples" / "embed.toml")
    command = [PROGRAMS / "fanin", "run", embed, "--lines", "text=-"]
    done = subprocess.run(
        command, input=b"hello\n\xff", capture_output=True, check=False
    )
    real = [json.loads(line) for line in done.stdout.splitlines()]
    [row] = real[0]["outputs"]["embedding"]
    row[:] = [round(number, 2) for number in row[:2]]
    assert real == [json.loads(line) for line in "".join(blocks("json")).splitlines()]


for check in [shell_lines_run, pipeline_files_are_read, records_look_as_shown]:
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(scratch))
    print(f"{check.__name__} ... ok")
