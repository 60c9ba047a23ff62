"""Processes of `fanin serve`, for scripts whose first argument is the command."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

FANIN = sys.argv[1]
HERE = Path(__file__).resolve().parent
EMBED = HERE.parent.parent / "examples" / "embed.toml"
ECHO = "format = 1\ninputs.x = { type = 'f32', shape = ['n', 4] }\noutputs.y = 'x'"


def start(stack: ExitStack, *command: object, **options: object) -> subprocess.Popen:
    process = subprocess.Popen(list(map(str, command)), text=True, **options)
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process


class Served:
    def __init__(
        self, stack: ExitStack, *arguments: object, grpc: str = "0", **variables: str
    ) -> None:
        command = [FANIN, "serve", *arguments, "--http", "0", "--grpc", grpc]
        environment = os.environ | variables
        self.process = start(stack, *command, stderr=subprocess.PIPE, env=environment)
        line = self.message()
        assert "serving" in line, line
        self.http, self.grpc = re.findall(r"127\.0\.0\.1:\d+", line)

    def message(self) -> str:
        return self.process.stderr.readline()

    def stop(self) -> None:
        self.process.terminate()
        assert self.process.wait(60) == 0


def wait_until(is_so: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 120
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def run_checks(*checks: Callable[[ExitStack, Path], None]) -> None:
    """Gives each a folder, and a stack that ends its processes."""
    for check in checks:
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as processes:
            check(processes, Path(scratch))
        print(f"{check.__name__} ... ok")
