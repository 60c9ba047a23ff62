"""Judges cases in worker processes, so that the run outlives a crash or a hang of ONNX Runtime."""

import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path

from . import catalog
from .engines import RUNNER_PATIENCE_SECONDS, Runner
from .judge import Outcome, Trial, Verdict

# Longer than a worker waits for its runner, so that a hang of fanin is never blamed on ONNX Runtime.
PATIENCE_SECONDS = RUNNER_PATIENCE_SECONDS + 20
# An absurd allocation by either engine then fails, and leaves the machine alone.
ADDRESS_SPACE = 8 << 30


class Worker:
    def __init__(self, program: Path, seed: int, scratch: str) -> None:
        self._arguments = (program, seed, Path(tempfile.mkdtemp(dir=scratch)))
        self._start()

    def _start(self) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        # A fork starts at once, with the libraries loaded. This process has no threads to lose.
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=_serve, args=(theirs, *self._arguments), daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, number: int) -> None:
        self.number = number
        self._deadline = time.monotonic() + PATIENCE_SECONDS
        self._so_far = Outcome(Verdict.NO_REFERENCE, "ONNX Runtime crashed or hung")
        self.pipe.send(number)

    def poll(self) -> Outcome | None:
        """The outcome of its case, if there is one by now."""
        try:
            while self.pipe.poll():
                is_final, message = self.pipe.recv()
                if not isinstance(message, Outcome):
                    sys.exit(f"the tester itself failed on case {self.number}:\n{message}")
                self._so_far = message
                if is_final:
                    return self._so_far
            if time.monotonic() < self._deadline:
                return None
        except (EOFError, ConnectionError):
            pass
        self.stop()
        self._start()
        return self._so_far

    def stop(self) -> None:
        """Its runner ends by itself, on finding its input closed."""
        self._process.kill()
        self._process.join()
        self.pipe.close()


def outcomes(
    program: Path, seed: int, numbers: Iterator[int], count: int, jobs: int
) -> Iterator[tuple[int, Outcome]]:
    """Judges cases until `count` had a reference. Which those are does not depend on `jobs`."""
    with tempfile.TemporaryDirectory() as scratch:
        idle = [Worker(program, seed, scratch) for _ in range(jobs)]
        busy: list[Worker] = []
        try:
            while True:
                while idle and len(busy) < count and (number := next(numbers, None)) is not None:
                    busy.append(idle.pop())
                    busy[-1].begin(number)
                if not busy:
                    return
                wait([worker.pipe for worker in busy], timeout=1)
                for worker in list(busy):
                    if outcome := worker.poll():
                        busy.remove(worker)
                        idle.append(worker)
                        count -= outcome.verdict != Verdict.NO_REFERENCE
                        yield worker.number, outcome
        finally:
            for worker in idle + busy:
                worker.stop()


def _serve(pipe: Connection, program: Path, seed: int, folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The last words of ONNX Runtime would litter the report. `--case` shows them.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    runner = Runner(program, folder)
    parent = multiprocessing.parent_process()
    assert parent
    # Forks hold copies of the parent's end of the pipe, so that would not close if the parent were killed.
    while parent.sentinel not in wait([pipe, parent.sentinel]):
        try:
            trial = Trial(catalog.make(seed, pipe.recv()))
            pipe.send((True, trial.judge(runner, lambda so_far: pipe.send((False, so_far)))))
        except Exception:  # noqa: BLE001 - the parent reports it.
            pipe.send((True, traceback.format_exc()))
