"""Checks the embed_corpus example: its rows, Ctrl-C, bad input and memory.

Usage: embed_corpus.py PATH_TO_EXAMPLE
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

EXAMPLE = sys.argv[1]
REFERENCE = Path(__file__).parent.parent / "data" / "minilm-reference.json"
SENTENCES = json.loads(REFERENCE.read_text(encoding="utf-8"))["sentences"]
TEXT = "".join(sentence["text"] + "\n" for sentence in SENTENCES).encode()


def assert_rows(path: Path) -> int:
    """The file must hold the reference embeddings, over and over."""
    rows = np.load(path)
    expected = np.resize([sentence["embedding"] for sentence in SENTENCES], rows.shape)
    np.testing.assert_allclose(rows, expected, atol=1e-4)
    return len(rows)


def peak_kib(folder: Path, repeats: int) -> int:
    """Trailing spaces make the input large without making the model slow."""
    text, out = folder / "large.txt", folder / "large.npy"
    with text.open("wb") as file:
        for _ in range(repeats):
            file.write(TEXT.replace(b"\n", b" " * 100_000 + b"\r\n"))
    child = subprocess.Popen([EXAMPLE, text, out])
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0 and assert_rows(out) == repeats * len(SENTENCES)
    return usage.ru_maxrss


def memory_is_flat(folder: Path) -> None:
    small, large = peak_kib(folder, 25), peak_kib(folder, 250)
    assert large < small * 1.1, (small, large)


def ctrl_c_leaves_a_valid_file(folder: Path) -> None:
    out = folder / "interrupted.npy"
    child = subprocess.Popen(
        [EXAMPLE, "/dev/stdin", out], stdin=subprocess.PIPE, stderr=subprocess.PIPE
    )
    assert child.stdin and child.stderr
    while not out.exists() or len(np.load(out)) == 0:
        child.stdin.write(TEXT)
        child.stdin.flush()
    child.send_signal(signal.SIGINT)
    assert child.wait(timeout=120) == 130
    assert f"the first {assert_rows(out)} rows" in child.stderr.read().decode()


def a_bad_line_is_named_and_the_rows_before_it_stay(folder: Path) -> None:
    text, out = folder / "latin1.txt", folder / "partial.npy"
    text.write_bytes(TEXT + b"caf\xe9\n" + TEXT)
    result = subprocess.run(
        [EXAMPLE, text, out], check=False, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert f"line {len(SENTENCES) + 1} is not UTF-8" in result.stderr, result.stderr
    assert assert_rows(out) == len(SENTENCES)


with tempfile.TemporaryDirectory() as scratch:
    memory_is_flat(Path(scratch))
    ctrl_c_leaves_a_valid_file(Path(scratch))
    a_bad_line_is_named_and_the_rows_before_it_stay(Path(scratch))
