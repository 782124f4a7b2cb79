"""Running cases in a process of their own, where an abort or a hang costs one case."""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import gc
import json
import os
import queue
import select
import signal
import subprocess
import sys
import tempfile
import threading
from dataclasses import asdict
from typing import Any, Mapping, Sequence

from hal.conformance.cases import all_cases
from hal.conformance.outcomes import Result, run_case
from hal.errors import ExecutionError
from hal.toolchain.workspace import OWN_PROCESS_GROUP

_START_SECONDS = 300
_STDERR_CHARACTERS = 4000


class Worker:
    """Runs cases in a child process, which is replaced after a crash, a timeout or a wrong result."""

    def __init__(self, config: Mapping[str, Any], wide: Sequence[str], gradients: bool) -> None:
        self._job = json.dumps({"config": dict(config), "cases": [list(wide), gradients]})
        self._timeout = config["timeout"]
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, name: str, stopping: threading.Event) -> Result:
        """Run a case. An earlier case may have damaged the process, so a failure is confirmed in a fresh process."""
        while not stopping.is_set():
            fresh = self._process is None
            result = self._run_once(name)
            if result.outcome not in ("crash", "timeout", "wrong"):
                return result
            self.stop()
            if fresh:
                return result
        return Result(name, "excluded", "the run was stopped")

    def kill(self) -> None:
        """End the process and its children now. Any thread may call this."""
        process = self._process
        if process is not None and process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def stop(self) -> None:
        """End the process, and clean up after it."""
        self.kill()
        process, self._process = self._process, None
        if process is not None:
            process.communicate()
            self._stderr.close()

    def _run_once(self, name: str) -> Result:
        process = self._process or self._start()
        self._stderr.truncate(0)
        answer = self._ask(process, json.dumps(name), self._timeout)
        if answer:
            return Result(**json.loads(answer))
        if answer is None:
            detail = f"no answer in {self._timeout:g} s"
            return Result(name, "timeout", detail, stderr=self._read_stderr(), seconds=self._timeout)
        self.kill()
        status = process.wait()
        name_of_signal = signal.Signals(-status).name if status < 0 else None
        ending = f"was killed by {name_of_signal}" if name_of_signal else f"exited with status {status}"
        return Result(name, "crash", f"the process {ending}", name_of_signal, self._read_stderr())

    def _start(self) -> subprocess.Popen[bytes]:
        self._stderr = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - it lives as long as the process
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            # OpenMP's idle threads would spin, on the cores that other workers need.
            env={"OMP_WAIT_POLICY": "PASSIVE", **os.environ, "PYTHONPATH": path},
            **OWN_PROCESS_GROUP,
        )
        if not self._ask(self._process, self._job, _START_SECONDS):
            stderr = self._read_stderr()
            self.stop()
            help = "mend the error that it printed"
            raise ExecutionError("a conformance worker did not start", notes=[stderr], help=help)
        return self._process

    def _ask(self, process: Any, line: str, seconds: float) -> bytes | None:
        """Send a line and return the reply: empty if the process ended, and None after a timeout."""
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(f"{line}\n".encode())
            process.stdin.flush()
        ready = select.select([process.stdout], [], [], seconds)[0]
        return process.stdout.readline() if ready else None

    def _read_stderr(self) -> str:
        self._stderr.seek(0)
        return self._stderr.read().decode(errors="replace")[:_STDERR_CHARACTERS]


def serve() -> None:
    """A `Worker`'s process: read a job and then case names from stdin, and answer each on the original stdout."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    faulthandler.enable()
    gc.set_threshold(50_000)  # Tracing makes so many objects that the usual rate would take a tenth of the time.
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    _thread.start_new_thread(_read, (lines,))  # Unknown to `threading`, so that cases see only one thread.
    job = json.loads(lines.get())
    by_name = {case.name: case for case in all_cases(*job["cases"])}
    print(json.dumps({}), file=answers)
    while True:
        result = run_case(by_name[json.loads(lines.get())], job["config"])
        print(json.dumps(asdict(result)), file=answers)


def _read(lines: queue.SimpleQueue[str]) -> None:
    """Queue the parent's lines. This has its own thread, so that the worker ends with its parent even in a hang."""
    # Not sys.stdin, whose lock a forked child would find held.
    for line in os.fdopen(os.dup(sys.stdin.fileno())):
        lines.put(line)
    os._exit(0)
